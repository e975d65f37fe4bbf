"""Matrix products."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING

from nnkit.core.composite import composite
from nnkit.core.dispatch import apply
from nnkit.core.promotion import TensorLike, unify
from nnkit.core.tape import Op
from nnkit.core.views import reshape_unchecked
from nnkit.errors import DTypeError, ShapeError
from nnkit.graph import primitives
from nnkit.graph.dtypes import BOOL, FLOAT32, is_half
from nnkit.ops.shapes import expand_dims, squeeze

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor

_matmul = Op(
    primitives.matmul,
    lambda g, y, transposed: product(g, y, not transposed),
    lambda g, x, transposed: product(g.mT, x) if transposed else product(x.mT, g),
)


def product(x: Tensor, y: Tensor, transposed: bool = False) -> Tensor:
    """`x @ y`, or `x @ y.mT`, for operands of one dtype that are known to fit. 16 bits sum in 32.

    The flag, unlike a transpose of `y`, gives `y` a gradient that is laid out as `y` is.
    """
    if y.ndim == 2 and x.ndim != 2:  # one large product is faster than a stack of small ones
        *leading, width = x.shape
        rows = product(reshape_unchecked(x, (prod(leading), width)), y, transposed)
        return reshape_unchecked(rows, (*leading, rows.shape[1]))
    dtype = x._data.dtype
    accumulator = FLOAT32 if dtype.itemsize == 2 and is_half(dtype) else dtype
    return apply(_matmul, x, y, transposed=transposed, accumulator=accumulator)


def matmul(x: TensorLike, y: TensorLike) -> Tensor:
    """NumPy's `x @ y`: leading axes broadcast, and a vector acts as one row or one column."""
    x, y = unify(x, y)
    if x.dtype == BOOL:
        raise DTypeError("matmul expects numbers, got bool; convert with .to")
    inner = y.shape[-2:][:1]
    if not x.shape or x.shape[-1:] != inner:
        raise ShapeError(
            f"cannot multiply shapes {x.shape} and {y.shape}: the columns of the first must be "
            "as many as the rows of the second"
        )
    return _with_vector(x, y) if 1 in (x.ndim, y.ndim) else product(x, y)


@composite
def _with_vector(x: Tensor, y: Tensor) -> Tensor:
    if y.ndim == 1:
        return squeeze(product(x, expand_dims(y, 1)), -1)
    return squeeze(product(expand_dims(x, 0), y), -2)
