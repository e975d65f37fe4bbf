"""Tensors that come a block at a time, so that no tool has to hold a whole one."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import product
from math import prod
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nnkit.backends.devices import device_name, gpu_named
from nnkit.checkpoint.specs import DTYPES, TensorSpec, spec_of
from nnkit.errors import DTypeError, ShapeError
from nnkit.graph.dtypes import DType
from nnkit.graph.primitives import Array, Shape

Block: TypeAlias = NDArray[Any]
Window: TypeAlias = tuple[Any, ...]  # slices, then an Ellipsis

BLOCK = 1 << 18  # elements; a block stays in the cache while it is hashed, cast and written


class Blockwise(Protocol):
    @property
    def spec(self) -> TensorSpec: ...

    def blocks(self) -> Iterator[Block]:
        """A contiguous array for each of the shape's `windows`, so equal shapes go in step."""


class Computed(NamedTuple):
    spec: TensorSpec
    blocks: Callable[[], Iterator[Block]]


class Held(NamedTuple):
    """An array in any layout or byte order, or anything that `np.asarray` turns into one."""

    spec: TensorSpec
    array: Any

    def blocks(self) -> Iterator[Block]:
        array = np.asarray(self.array)
        for window, _ in windows(array.shape):
            yield np.asarray(array[window], self.spec.dtype, order="C")


def hold(array: Any, name: str) -> Held:
    try:  # a named tuple's own constructor is three times slower
        return tuple.__new__(Held, (_spec(array.dtype, array.shape), array))
    except (AttributeError, TypeError):
        got = getattr(array, "dtype", type(array).__name__)
        raise DTypeError(f"expected {name!r} to be a NumPy array of numbers, got {got}") from None
    except ValueError as error:
        raise ShapeError(f"a checkpoint cannot hold {name!r}: {error}") from None


@lru_cache(4096)
def _spec(dtype: DType, shape: Shape) -> TensorSpec:
    if not isinstance(dtype, np.dtype) or DTYPES.get(dtype.name, ("", 0))[1] < 8:
        raise TypeError
    return spec_of(dtype.name, tuple(shape))


def windows(shape: Shape, most: int = BLOCK) -> Iterator[tuple[Window, Shape]]:
    """The index and shape of each box of at most `most` elements, in row-major order.

    Boxes are a power of two deep, so each lies inside one box of any larger limit.
    """
    if prod(shape) <= most:
        yield (...,), shape
        return
    axis = next(axis for axis in range(len(shape)) if prod(shape[axis + 1 :]) <= most)
    length, rest = shape[axis], shape[axis + 1 :]
    depth = 1 << (most // prod(rest)).bit_length() - 1
    for outer in product(*map(range, shape[:axis])):
        lead = [slice(index, index + 1) for index in outer]
        for first in range(0, length, depth):
            box = (*[1] * axis, min(depth, length - first), *rest)
            yield (*lead, slice(first, first + depth), ...), box


def beside(tensor: Blockwise, array: Block) -> Iterator[tuple[Block, Block]]:
    """Each block, with a view of the part of `array` that broadcasts against it."""
    for (window, _), block in zip(windows(tensor.spec.shape), tensor.blocks(), strict=True):
        cuts = zip(window[:-1], array.shape, strict=False)
        yield block, array[(*(slice(None) if size == 1 else cut for cut, size in cuts), ...)]


def recut(pieces: Iterator[Block], shapes: Iterable[Shape]) -> Iterator[Block]:
    """The elements of the pieces, in their order, as contiguous arrays of these shapes."""
    held: list[Block] = []
    for shape in shapes:
        size = prod(shape)
        while sum(map(len, held)) < size:
            held.append(next(pieces).reshape(-1))
        flat = held[0] if len(held) == 1 else np.concatenate(held)
        held = [flat[size:]] if len(flat) > size else []
        yield flat[:size].reshape(shape)
    next(pieces, None)  # lets their source finish


def fill(array: Block, tensor: Blockwise) -> Block:
    for (window, _), block in zip(windows(array.shape), tensor.blocks(), strict=True):
        array[window] = block
    return array


def whole(tensor: Blockwise) -> Block:
    return fill(np.empty(tensor.spec.array_shape, tensor.spec.dtype), tensor)


def drain(tensor: Blockwise) -> None:
    """Reads a tensor for the errors that this raises."""
    for _ in tensor.blocks():
        pass


def as_bytes(array: Block) -> memoryview:
    """The memory of a contiguous array. bfloat16 has no buffer of its own."""
    return array.reshape(-1).view(np.uint8).data


def from_device(array: Array, name: str) -> Blockwise:
    """An array of any device, whose values are fetched only as its blocks are asked for."""
    held = hold(array, name)
    return held if array.device == "cpu" else Computed(held.spec, partial(_downloaded, array))


def _downloaded(array: Array) -> Iterator[Block]:
    shapes = (shape for _, shape in windows(array.shape))
    return gpu_named(device_name(array)).download_blocks(array, shapes)


def to_gpu(tensor: Blockwise, device: str) -> Array:
    return gpu_named(device).upload_blocks(tensor.blocks(), tensor.spec.shape, tensor.spec.dtype)


Progress: TypeAlias = Callable[[int, int], object]  # bytes done, and bytes in all


class Meter:
    """Counts the bytes that pass through the tensors which it watches."""

    def __init__(self, progress: Progress | None) -> None:
        self._progress, self._done, self._total = progress, 0, 0

    def watch(self, tensors: Mapping[str, Blockwise]) -> dict[str, Blockwise]:
        """The same tensors, each of which is expected to be read once more."""
        if self._progress is None:
            return dict(tensors)
        self._total += sum(tensor.spec.nbytes for tensor in tensors.values())
        return {
            name: Computed(tensor.spec, partial(self._blocks, tensor, self._progress))
            for name, tensor in tensors.items()
        }

    def _blocks(self, tensor: Blockwise, progress: Progress) -> Iterator[Block]:
        for block in tensor.blocks():
            yield block
            self._done += block.nbytes
            progress(self._done, self._total)
