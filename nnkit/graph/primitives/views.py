"""Primitives that need no buffer: views, and `arange`."""

from collections.abc import Callable, Sequence
from math import prod
from operator import index
from typing import Any, TypeAlias

from nnkit.graph.dtypes import INT64
from nnkit.graph.primitives.base import (
    Array,
    Axes,
    BasicKey,
    Inferred,
    Kind,
    Primitive,
    Shape,
    Shaped,
)
from nnkit.graph.sizes import identical

Strides: TypeAlias = tuple[int, ...]
Strided: TypeAlias = tuple[int, Shape, Strides]  # with the offset of its first element


class NotAView(Exception):
    """A reshape that no strides can express."""


class View(Primitive):
    """`restride(shape, strides, **params)` says where the elements of the result lie."""

    __slots__ = ("restride",)

    def __init__(
        self, name: str, run: Callable[..., Array], restride: Callable[..., Strided]
    ) -> None:
        def infer(x: Shaped, **params: Any) -> Inferred:
            if "shape" in params:
                return params["shape"], x.dtype
            return restride(x.shape, (0,) * len(x.shape), **params)[1], x.dtype

        super().__init__(name, Kind.VIEW, run, infer)
        self.restride = restride


def contiguous_strides(shape: Shape) -> Strides:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def slice_range(item: slice, length: int) -> tuple[int, int, int]:
    """The start, count and step of a slice. Unlike `slice.indices`, it follows symbols."""
    step = 1 if item.step is None else index(item.step)
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def end(given: int | None, default: int) -> int:
        if given is None:
            return default
        return max(given + length, low) if given < 0 else min(given, high)

    if step > 0:
        start, stop = end(item.start, low), end(item.stop, high)
        return start, (max(stop - start, 0) + (step - 1)) // step, step
    start, stop = end(item.start, high), end(item.stop, low)
    return start, (max(start - stop, 0) - (step + 1)) // -step, step


def spelled_out(key: BasicKey, ndim: int) -> BasicKey:
    """The key with an item for every axis, and no Ellipsis."""
    spare = [slice(None)] * (ndim - sum(item is not None and item is not ... for item in key))
    at = next((n for n, item in enumerate(key) if item is ...), len(key))
    return *key[:at], *spare, *key[at + 1 :]


def _sliced(own: Shape, strides: Strides, key: BasicKey) -> Strided:
    offset, sizes, steps, axis = 0, [], [], 0
    for item in spelled_out(key, len(own)):
        if item is None:
            sizes.append(1)
            steps.append(0)
            continue
        if type(item) is not slice:
            offset += (item + own[axis] if item < 0 else item) * strides[axis]
        elif item.start is item.stop is item.step is None:
            sizes.append(own[axis])
            steps.append(strides[axis])
        else:
            start, count, step = slice_range(item, own[axis])
            offset += start * strides[axis]
            sizes.append(count)
            steps.append(strides[axis] * step)
        axis += 1
    return offset, tuple(sizes), tuple(steps)


def _reshaped(own: Shape, strides: Strides, shape: Shape) -> Strided:
    """Each run of axes that lie together must be made up of whole new axes."""
    if identical(prod(own), 0):
        return 0, shape, contiguous_strides(shape)
    runs: list[tuple[int, int]] = []
    for size, stride in zip(own, strides, strict=True):
        if not identical(size, 1):
            if runs and identical(runs[-1][1], size * stride):
                size = runs.pop()[0] * size
            runs.append((size, stride))
    steps, done = [], 1
    for size in reversed(shape):
        steps.append(runs[-1][1] * done if runs else 1)
        done *= size
        if runs and identical(done, runs[-1][0]):
            runs.pop()
            done = 1
    if runs:
        raise NotAView
    return 0, shape, tuple(steps[::-1])


def _transposed(own: Shape, strides: Strides, axes: Axes) -> Strided:
    return 0, tuple([own[axis] for axis in axes]), tuple([strides[axis] for axis in axes])


def _broadcast(own: Shape, strides: Strides, shape: Shape) -> Strided:
    """The stride is 0 along every axis where the value stays the same."""
    kept = [0 if identical(size, 1) else stride for size, stride in zip(own, strides, strict=True)]
    return 0, shape, tuple(([0] * len(shape) + kept)[len(kept) :])


def _windowed(own: Shape, strides: Strides, slides: Sequence[Sequence[int]]) -> Strided:
    """Splits the axes from 1 on, each by a count of windows and their size, stride and dilation."""
    sizes, steps = list(own), list(strides)
    for axis, (count, size, stride, dilation, _) in reversed(list(enumerate(slides, 1))):
        sizes[axis : axis + 1] = count, size
        steps[axis : axis + 1] = strides[axis] * stride, strides[axis] * dilation
    return 0, tuple(sizes), tuple(steps)


def _windows(xp: Any, x: Array, slides: Sequence[Sequence[int]]) -> Array:
    return xp.lib.stride_tricks.as_strided(x, *_windowed(x.shape, x.strides, slides)[1:])


windows = View("windows", _windows, _windowed)
reshape = View("reshape", lambda xp, x, shape: x.reshape(shape), _reshaped)
transpose = View("transpose", lambda xp, x, axes: x.transpose(axes), _transposed)
broadcast_to = View("broadcast_to", lambda xp, x, shape: xp.broadcast_to(x, shape), _broadcast)
basic_slice = View("slice", lambda xp, x, key: x[key], _sliced)

arange = Primitive(
    "arange",
    Kind.SOURCE,
    lambda xp, size: xp.arange(size, dtype=INT64),
    lambda size: ((size,), INT64),
)
