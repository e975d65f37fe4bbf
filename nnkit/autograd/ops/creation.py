"""Ways to make a tensor."""

from __future__ import annotations

from math import ceil
from typing import TYPE_CHECKING

import numpy as np

from nnkit.autograd.base import TensorBase
from nnkit.autograd.dispatch import create
from nnkit.autograd.fusing import fused
from nnkit.autograd.operands import TensorLike, as_plain, as_tensor, cast, from_plain
from nnkit.autograd.ops.bounds import checked_indices
from nnkit.autograd.ops.shapes import Ints, as_shape, broadcast_to, reshape_to
from nnkit.errors import ArgumentError
from nnkit.graph import primitives
from nnkit.graph.dtypes import FLOAT32, FLOAT64, INT64, DType, DTypeLike, as_dtype
from nnkit.graph.primitives import Shape

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor


def tensor(
    data: TensorLike,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A copy of `data`, with no history. An array keeps its dtype; Python floats become float32."""
    if isinstance(data, TensorBase):
        result = data.detach().to(dtype=dtype, device=device)
    else:
        array = as_plain(data)
        if dtype is None:
            from_python = array.dtype == FLOAT64 and not hasattr(data, "__array__")
            dtype = FLOAT32 if from_python else array.dtype
        result = from_plain(data if np.isscalar(data) else array, as_dtype(dtype), device or "cpu")
    result.requires_grad = requires_grad
    return result


def full(
    shape: Ints, value: float, dtype: DTypeLike | None = None, device: str | None = None
) -> Tensor:
    return broadcast_to(tensor(value, dtype, device), shape)


def zeros(shape: Ints, dtype: DTypeLike = "float32", device: str | None = None) -> Tensor:
    return full(shape, 0, dtype, device)


def ones(shape: Ints, dtype: DTypeLike = "float32", device: str | None = None) -> Tensor:
    return full(shape, 1, dtype, device)


def zeros_like(x: TensorLike) -> Tensor:
    x = as_tensor(x)
    return zeros(x.shape, x.dtype, x.device)


def ones_like(x: TensorLike) -> Tensor:
    x = as_tensor(x)
    return ones(x.shape, x.dtype, x.device)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> Tensor:
    """Evenly spaced values up to but not including `stop`: int64, or float32 if any is a float."""
    if stop is None:
        start, stop = 0, start
    if step == 0:
        raise ArgumentError("arange expects a step other than 0")
    whole = all(isinstance(bound, int | np.integer) for bound in (start, stop, step))
    values = create(primitives.arange, device or "cpu", size=max(ceil((stop - start) / step), 0))
    if (start, step) != (0, 1):
        values = (values if whole else cast(values, FLOAT64)) * step + start
    return cast(values, (INT64 if whole else FLOAT32) if dtype is None else as_dtype(dtype))


def full_like(x: TensorLike, value: float) -> Tensor:
    x = as_tensor(x)
    return full(x.shape, value, x.dtype, x.device)


def linspace(
    start: float, stop: float, num: int, dtype: DTypeLike = "float32", device: str | None = None
) -> Tensor:
    """`num` evenly spaced values, from `start` to `stop`, both included."""
    (num,) = as_shape(num)
    return _spaced(arange(num, device=device), start, stop, as_dtype(dtype))


@fused
def _spaced(positions: Tensor, start: float, stop: float, dtype: DType) -> Tensor:
    share = cast(positions, FLOAT64) / max(positions.size - 1, 1)
    return cast(share * stop + (1 - share) * start, dtype)


def eye(
    rows: int, columns: int | None = None, dtype: DTypeLike = "float32", device: str | None = None
) -> Tensor:
    """Ones on the diagonal, and zeros elsewhere."""
    return _marked(*grid(as_shape((rows, rows if columns is None else columns)), device), dtype)


@fused
def _marked(x: Tensor, y: Tensor, dtype: DTypeLike) -> Tensor:
    return cast(x == y, as_dtype(dtype))


def grid(shape: Shape, device: str | None) -> tuple[Tensor, Tensor]:
    """The row and the column of each element of a matrix."""
    rows, columns = (arange(size, device=device) for size in shape)
    return broadcast_to(reshape_to(rows, (shape[0], 1)), shape), broadcast_to(columns, shape)


def one_hot(labels: TensorLike, num_classes: int, dtype: DTypeLike = "int64") -> Tensor:
    """Adds a last axis that is 1 at each label. Raises `OutOfRangeError` for one outside it."""
    labels = checked_indices(as_tensor(labels), num_classes, "the classes", lowest=0)
    shape = (*labels.shape, num_classes)
    spread = broadcast_to(reshape_to(labels, (*labels.shape, 1)), shape)
    return _marked(spread, arange(num_classes, device=labels.device), dtype)
