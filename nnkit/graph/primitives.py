"""The few operations that everything else is written in.

A primitive is defined once, against an array namespace `xp` that is NumPy or CuPy. Operands arrive
with their dtypes already unified. The compiler derives kernels from the same definitions: an
elementwise primitive is a NumPy function name, and a view's strides come from running it.
"""

from collections.abc import Callable
from enum import Enum
from math import prod
from typing import Any, Protocol, TypeAlias

import numpy as np

from nnkit.errors import ShapeError
from nnkit.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType

Array: TypeAlias = Any  # of NumPy or CuPy
Shape: TypeAlias = tuple[int, ...]
Axes: TypeAlias = tuple[int, ...]
BasicKey: TypeAlias = tuple[Any, ...]  # integers, slices and None, then an Ellipsis
Inferred: TypeAlias = tuple[Shape, DType]


class Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> DType: ...


class Kind(Enum):
    """How the compiler treats a primitive."""

    SOURCE = "has no operands"
    VIEW = "changes only strides"
    ELEMENTWISE = "fuses with its neighbours"
    REDUCTION = "fuses with its neighbours, and keeps the reduced axes at size 1"
    ROUTINE = "has a kernel of its own"


class Primitive:
    """`run(xp, *arrays, **params)` computes it; `infer(*operands, **params)` types the result."""

    __slots__ = ("infer", "kind", "name", "run")

    def __init__(
        self, name: str, kind: Kind, run: Callable[..., Array], infer: Callable[..., Inferred]
    ) -> None:
        self.name, self.kind, self.run, self.infer = name, kind, run, infer

    def __repr__(self) -> str:
        return self.name


def broadcast_shapes(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise ShapeError(
            f"shapes {listed} do not broadcast: counted from the end, sizes must be equal or 1"
        ) from None


def _elementwise(name: str, result: DType | None = None) -> Primitive:
    def infer(*operands: Shaped) -> Inferred:
        shape = broadcast_shapes(*(operand.shape for operand in operands))
        return shape, operands[-1].dtype if result is None else result

    return Primitive(name, Kind.ELEMENTWISE, lambda xp, *xs: getattr(xp, name)(*xs), infer)


add = _elementwise("add")
subtract = _elementwise("subtract")
multiply = _elementwise("multiply")
divide = _elementwise("divide")
power = _elementwise("power")
maximum = _elementwise("maximum")
minimum = _elementwise("minimum")
negative = _elementwise("negative")
absolute = _elementwise("absolute")
sqrt = _elementwise("sqrt")
exp = _elementwise("exp")
log = _elementwise("log")
tanh = _elementwise("tanh")
bitwise_and = _elementwise("bitwise_and")
bitwise_or = _elementwise("bitwise_or")
bitwise_xor = _elementwise("bitwise_xor")
invert = _elementwise("invert")
right_shift = _elementwise("right_shift")
where = _elementwise("where")
less = _elementwise("less", BOOL)
less_equal = _elementwise("less_equal", BOOL)
equal = _elementwise("equal", BOOL)
not_equal = _elementwise("not_equal", BOOL)
isfinite = _elementwise("isfinite", BOOL)
cast = Primitive(
    "cast",
    Kind.ELEMENTWISE,
    lambda xp, x, dtype: x.astype(dtype),
    lambda x, dtype: (x.shape, dtype),
)
copy = Primitive("copy", Kind.ELEMENTWISE, lambda xp, x: x.copy(), lambda x: (x.shape, x.dtype))


def _reduction(name: str, run: Callable[..., Array]) -> Primitive:
    def infer(x: Shaped, axes: Axes) -> Inferred:
        return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)), x.dtype

    return Primitive(name, Kind.REDUCTION, run, infer)


_LONGEST_FLOAT32_CHAIN = 256


def _sum(xp: Any, x: Array, axes: Axes) -> Array:
    # NumPy adds pairwise only along contiguous memory; elsewhere a long float32 sum drifts.
    if x.size > _LONGEST_FLOAT32_CHAIN and x.dtype == FLOAT32:
        pairwise = x.flags.c_contiguous and axes[0] == x.ndim - len(axes)
        if not pairwise and prod(x.shape[axis] for axis in axes) > _LONGEST_FLOAT32_CHAIN:
            return x.sum(axes, FLOAT64, keepdims=True).astype(FLOAT32)
    return x.sum(axes, x.dtype, keepdims=True)


reduce_sum = _reduction("sum", _sum)
reduce_max = _reduction("max", lambda xp, x, axes: x.max(axes, keepdims=True))
reduce_min = _reduction("min", lambda xp, x, axes: x.min(axes, keepdims=True))


def _view(name: str, run: Callable[..., Array]) -> Primitive:
    def infer(x: Shaped, **params: Any) -> Inferred:
        weightless = np.broadcast_to(False, x.shape)
        return run(np, weightless, **params).shape, x.dtype

    return Primitive(name, Kind.VIEW, run, infer)


reshape = _view("reshape", lambda xp, x, shape: x.reshape(shape))
transpose = _view("transpose", lambda xp, x, axes: x.transpose(axes))
broadcast_to = _view("broadcast_to", lambda xp, x, shape: xp.broadcast_to(x, shape))
subarray = _view("subarray", lambda xp, x, key: x[key])

arange = Primitive(
    "arange",
    Kind.SOURCE,
    lambda xp, size: xp.arange(size, dtype=INT64),
    lambda size: ((size,), INT64),
)


def _matmul(xp: Any, x: Array, y: Array, transposed: bool) -> Array:
    """`x @ y` for stacks of matrices; with `transposed`, `y` is stored as a layer's weight is."""
    return xp.matmul(x, y.swapaxes(-1, -2) if transposed else y)


def _infer_matmul(x: Shaped, y: Shaped, transposed: bool) -> Inferred:
    columns = y.shape[-2] if transposed else y.shape[-1]
    return (*broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], columns), x.dtype


def _assemble(xp: Any, *pieces: Array, shape: Shape, keys: tuple[BasicKey, ...]) -> Array:
    """Zeros, with each piece laid at its key. The keys select disjoint regions."""
    covered = sum(piece.size for piece in pieces) == prod(shape)
    result = (xp.empty if covered else xp.zeros)(shape, pieces[0].dtype)
    for piece, key in zip(pieces, keys, strict=True):
        result[key] = piece
    return result


def _scatter_add(xp: Any, x: Array, indices: Array, size: int) -> Array:
    """The adjoint of `take`: adds `x[:, i]` into `result[:, indices[i]]`."""
    result = xp.zeros((x.shape[0], size, x.shape[2]), x.dtype)
    xp.add.at(result, (slice(None), indices), x)
    return result


matmul = Primitive("matmul", Kind.ROUTINE, _matmul, _infer_matmul)
assemble = Primitive(
    "assemble", Kind.ROUTINE, _assemble, lambda *pieces, shape, keys: (shape, pieces[0].dtype)
)
# Both work along the middle of three axes, with a vector of indices that are known to be in range.
take = Primitive(
    "take",
    Kind.ROUTINE,
    lambda xp, x, indices: x.take(indices, axis=1),
    lambda x, indices: ((x.shape[0], *indices.shape, x.shape[2]), x.dtype),
)
scatter_add = Primitive(
    "scatter_add",
    Kind.ROUTINE,
    _scatter_add,
    lambda x, indices, size: ((x.shape[0], size, x.shape[2]), x.dtype),
)
