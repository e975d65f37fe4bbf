"""Primitives that need no buffer: views, and `arange`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnkit.graph.dtypes import INT64
from nnkit.graph.primitives.base import Array, Inferred, Kind, Primitive, Shaped


def _view(name: str, run: Callable[..., Array]) -> Primitive:
    def infer(x: Shaped, **params: Any) -> Inferred:
        weightless = np.ndarray(x.shape, bool, b"\0", 0, (0,) * len(x.shape))
        return run(np, weightless, **params).shape, x.dtype

    return Primitive(name, Kind.VIEW, run, infer)


def _windows(xp: Any, x: Array, slides: Sequence[Sequence[int]]) -> Array:
    """Splits the axes from 1 on, each by a count of windows and their size, stride and dilation."""
    shape, strides = list(x.shape), list(x.strides)
    for axis, (count, size, stride, dilation, _) in reversed(list(enumerate(slides, 1))):
        shape[axis : axis + 1] = count, size
        strides[axis : axis + 1] = x.strides[axis] * stride, x.strides[axis] * dilation
    return xp.lib.stride_tricks.as_strided(x, shape, strides)


windows = _view("windows", _windows)
reshape = _view("reshape", lambda xp, x, shape: x.reshape(shape))
transpose = _view("transpose", lambda xp, x, axes: x.transpose(axes))
broadcast_to = _view("broadcast_to", lambda xp, x, shape: xp.broadcast_to(x, shape))
basic_slice = _view("slice", lambda xp, x, key: x[key])

arange = Primitive(
    "arange",
    Kind.SOURCE,
    lambda xp, size: xp.arange(size, dtype=INT64),
    lambda size: ((size,), INT64),
)
