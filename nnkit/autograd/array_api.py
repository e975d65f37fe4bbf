"""The namespace of the Python array API standard, which `Tensor.__array_namespace__` gives.

It only respells nnkit's ops. docs/ecosystem.md lists where it departs from the standard.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from nnkit.autograd.dlpack import from_dlpack
from nnkit.autograd.tensor import Tensor
from nnkit.core.conversion import snapshot
from nnkit.core.promotion import is_tensor, unify
from nnkit.errors import ArgumentError, ShapeError
from nnkit.graph.dtypes import FLOAT32, INT64, UINT64, DType, as_dtype, promote
from nnkit.graph.primitives import broadcast_shapes
from nnkit.ops import (
    arithmetic,
    creation,
    elementary,
    gathering,
    joining,
    linalg,
    logic,
    ordering,
    products,
    reductions,
    repeating,
    segments,
    shapes,
)

_VERSIONS = "2021.12", "2022.12", "2023.12", "2024.12"
_DTYPES = {
    name: np.dtype(name)
    for name in "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64".split()
}
_AS_SPELLED = {
    arithmetic: """abs add ceil clip divide floor floor_divide maximum minimum multiply negative
        reciprocal remainder round sign square subtract trunc""",
    elementary: "cos cosh exp expm1 log log1p log2 log10 logaddexp sin sinh sqrt tan tanh",
    logic: """bitwise_and bitwise_or bitwise_xor equal greater greater_equal isfinite isinf isnan
        less less_equal logical_and logical_not logical_or logical_xor not_equal where""",
    reductions: "all any argmax argmin max mean min",
    shapes: "flip moveaxis squeeze",
    joining: "roll stack",
    repeating: "repeat tile tril triu",
    gathering: "take_along_axis",
    products: "matmul",
    segments: "nonzero",
}


def _dtype_of(x: Any) -> DType:
    return x.dtype if is_tensor(x) else as_dtype(x)


def _asarray(obj: Any, /, *, dtype: Any = None, device: Any = None, copy: Any = None) -> Tensor:
    x = (
        obj.to(dtype=dtype, device=device)
        if is_tensor(obj)
        else creation.tensor(obj, dtype, device)
    )
    if copy is False and not (is_tensor(obj) and (x.dtype, x.device) == (obj.dtype, obj.device)):
        raise ArgumentError("this takes a copy; to share an array's memory, use from_dlpack")
    return x


def _filled(value: Any) -> Callable[..., Tensor]:
    return lambda shape, *, dtype=None, device=None: creation.full(
        shape, value, FLOAT32 if dtype is None else dtype, device
    )


def _full_like(x: Tensor, /, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    dtype = x.dtype if dtype is None else dtype
    return creation.full(x.shape, fill_value, dtype, device or x.device)


def _eye(
    rows: int, columns: int | None = None, /, *, k: int = 0, dtype: Any = None, device: Any = None
) -> Tensor:
    ones = _filled(1)((rows, rows if columns is None else columns), dtype=dtype, device=device)
    return ones.tril(k).triu(k)


def _linspace(
    start: float,
    stop: float,
    /,
    num: int,
    *,
    dtype: Any = None,
    device: Any = None,
    endpoint: bool = True,
) -> Tensor:
    dtype = FLOAT32 if dtype is None else dtype
    return creation.linspace(start, stop, num + (not endpoint), dtype, device)[:num]


def _result_type(*operands: Any) -> DType:
    numbers = [x for x in operands if isinstance(x, int | float)]
    dtype = reduce(promote, [_dtype_of(x) for x in operands if not isinstance(x, int | float)])
    return unify(creation.zeros((), dtype), *numbers)[0].dtype


def _can_cast(source: Any, target: DType, /) -> bool:
    source = _dtype_of(source)
    kinds = {source.kind, target.kind}
    return (len(kinds) == 1 or kinds == {"i", "u"}) and np.can_cast(source, target)


def _finfo(x: Any, /) -> SimpleNamespace:
    info = np.finfo(dtype := _dtype_of(x))
    limits = {name: float(getattr(info, name)) for name in ("eps", "max", "min", "smallest_normal")}
    return SimpleNamespace(bits=info.bits, dtype=dtype, **limits)


def _in_dtype(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def typed(x: Tensor, /, *, dtype: Any = None, **options: Any) -> Tensor:
        dtype = UINT64 if dtype is None and x.dtype.kind == "u" else dtype
        return op(x.to(dtype=dtype), **options).to(dtype=dtype)

    return typed


def _cumulative(op: Callable[..., Tensor], initial: int) -> Callable[..., Tensor]:
    def running(x: Tensor, *, axis: int | None = None, include_initial: bool = False) -> Tensor:
        y = op(x, axis := _only_axis(x, axis))
        widths = [(int(n == axis), 0) for n in range(y.ndim)]
        return y.pad(widths, value=initial) if include_initial else y

    return _in_dtype(running)


def _only_axis(x: Tensor, axis: int | None) -> int:
    if axis is None and x.ndim != 1:
        raise ShapeError(f"expected axis= for a tensor of shape {x.shape}")
    return shapes.as_axes(axis or 0, x.ndim)[0]


def _diff(
    x: Tensor, /, *, axis: int = -1, n: int = 1, prepend: Any = None, append: Any = None
) -> Tensor:
    x = joining.concatenate([y for y in (prepend, x, append) if y is not None], axis)
    x = x.moveaxis(axis, 0)
    for _ in range(n):
        x = x[1:] - x[:-1]
    return x.moveaxis(0, axis)


def _concat(arrays: Sequence[Tensor], /, *, axis: int | None = 0) -> Tensor:
    return joining.concatenate([x.flatten() if axis is None else x for x in arrays], axis or 0)


def _broadcast_arrays(*arrays: Tensor) -> list[Tensor]:
    shape = broadcast_shapes(*[x.shape for x in arrays])
    return [x.broadcast_to(shape) for x in arrays]


def _tensordot(a: Tensor, b: Tensor, /, *, axes: Any = 2) -> Tensor:
    ours, theirs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    count = len(ours)
    a = a.moveaxis(tuple(ours), tuple(range(-count, 0)))
    b = b.moveaxis(tuple(theirs), tuple(range(count)))
    rows, inner, columns = a.shape[: a.ndim - count], b.shape[:count], b.shape[count:]
    if a.shape != rows + inner:
        raise ShapeError(f"expected to sum over equal axes, got {a.shape[len(rows) :]} and {inner}")
    m, k, n = map(math.prod, (rows, inner, columns))
    return (a.reshape(m, k) @ b.reshape(k, n)).reshape(rows + columns)


def _vecdot(a: Tensor, b: Tensor, /, *, axis: int = -1) -> Tensor:
    return (a.moveaxis(axis, -1)[..., None, :] @ b.moveaxis(axis, -1)[..., None])[..., 0, 0]


def _signbit(x: Tensor, /) -> Tensor:
    return (x < 0) | (1 / x < 0)


def _copysign(x: Any, sign: Any, /) -> Tensor:
    x, sign = unify(x, sign)
    return logic.where(_signbit(sign), -x.abs(), x.abs())


def _hypot(x: Any, y: Any, /) -> Tensor:
    return joining.stack(_broadcast_arrays(*unify(x, y))).norm(axis=0)


def _pow(x: Any, y: Any, /) -> Tensor:
    """Integers stay exact, by repeated squaring. Beyond 64, only a power's parity can matter."""
    base, exponent = unify(x, y)
    if base.is_floating:
        return arithmetic.power(x, y)
    result, exponent = creation.ones_like(base), arithmetic.minimum(exponent, 64 + exponent % 2)
    for bit in range(7):
        result, base = logic.where((exponent >> bit) & 1 == 1, result * base, result), base * base
    return result


def _left_shift(x: Any, bits: Any, /) -> Tensor:
    value, count = unify(x, bits)
    return value * _pow(2, count)


def _right_shift(x: Any, bits: Any, /) -> Tensor:
    """In two parts, so that each power of 2 fits the dtype."""
    value, count = unify(x, bits)
    count = count.clip(None, 8 * value.dtype.itemsize)
    return value // _pow(2, count // 2) // _pow(2, count - count // 2)


def _vector_norm(
    x: Tensor, /, *, axis: Any = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    axes = reductions.axes_of(x, axis)
    last = x.moveaxis(axes, tuple(range(-len(axes), 0)))
    norms = last.reshape(*last.shape[: x.ndim - len(axes)], reductions.count_along(x, axes))
    norms = norms.norm(ord, -1)
    return norms.expand_dims(axes) if keepdims else norms


def _default_dtypes(*, device: Any = None) -> dict[str, DType]:
    return {"real floating": FLOAT32, "integral": INT64, "indexing": INT64}


_INFO = SimpleNamespace(
    capabilities=lambda: {
        "boolean indexing": True,
        "data-dependent shapes": False,  # the `unique` functions are missing
        "max dimensions": 64,
    },
    default_device=lambda: "cpu",
    default_dtypes=_default_dtypes,
    devices=lambda: ["cpu"],
    dtypes=lambda *, device=None, kind=None: {
        name: x for name, x in _DTYPES.items() if kind is None or np.isdtype(x, kind)
    },
)

_SHARED_WITH_LINALG: dict[str, Any] = {
    "matmul": products.matmul,
    "matrix_transpose": lambda x, /: x.mT,
    "tensordot": _tensordot,
    "vecdot": _vecdot,
}
_LINALG: dict[str, Any] = {
    **{x: getattr(linalg, x) for x in "cholesky det eigh inv qr slogdet solve svd".split()},
    **_SHARED_WITH_LINALG,
    "diagonal": lambda x, /, *, offset=0: repeating.diagonal(x, offset, -2, -1),
    "eigvalsh": lambda x, /: linalg.eigh(x)[0],
    "outer": products.outer,
    "svdvals": lambda x, /: linalg.svd(x, full_matrices=False)[1],
    "trace": _in_dtype(lambda x, offset=0: repeating.diagonal(x, offset, -2, -1).sum(-1)),
    "vector_norm": _vector_norm,
}
_RESPELLED: dict[str, Any] = {
    **{f"a{x}": getattr(elementary, f"arc{x}") for x in "cos cosh sin sinh tan tan2 tanh".split()},
    **{name: _filled(value) for name, value in [("zeros", 0), ("ones", 1), ("empty", 0)]},
    **_SHARED_WITH_LINALG,
    "__array_api_version__": _VERSIONS[-1],
    "__array_namespace_info__": lambda: _INFO,
    "arange": creation.arange,
    "argsort": lambda x, /, *, axis=-1, descending=False, stable=True: x.argsort(axis, descending),
    "asarray": _asarray,
    "astype": lambda x, dtype, /, *, copy=True, device=None: x.to(dtype, device=device),
    "bitwise_invert": logic.invert,
    "bitwise_left_shift": _left_shift,
    "bitwise_right_shift": _right_shift,
    "broadcast_arrays": _broadcast_arrays,
    "broadcast_to": shapes.broadcast_to,
    "can_cast": _can_cast,
    "concat": _concat,
    "conj": snapshot,
    "copysign": _copysign,
    "count_nonzero": lambda x, /, *, axis=None, keepdims=False: (x != 0).sum(axis, keepdims),
    "cumulative_prod": _cumulative(ordering.cumprod, 1),
    "cumulative_sum": _cumulative(ordering.cumsum, 0),
    "diff": _diff,
    "e": math.e,
    "empty_like": lambda x, /, **options: _full_like(x, 0, **options),
    "expand_dims": lambda x, /, axis=0: x.expand_dims(axis),
    "eye": _eye,
    "finfo": _finfo,
    "from_dlpack": lambda x, /, *, device=None, copy=None: (
        creation.tensor(from_dlpack(x)) if copy else from_dlpack(x)
    ).to(device=device),
    "full": lambda shape, fill_value, **options: creation.full(shape, fill_value, **options),
    "full_like": _full_like,
    "hypot": _hypot,
    "iinfo": lambda x, /: np.iinfo(_dtype_of(x)),
    "inf": math.inf,
    "isdtype": np.isdtype,
    "linspace": _linspace,
    "meshgrid": lambda *arrays, indexing="xy": [*repeating.meshgrid(*arrays, indexing=indexing)],
    "nan": math.nan,
    "newaxis": None,
    "ones_like": lambda x, /, **options: _full_like(x, 1, **options),
    "permute_dims": lambda x, /, axes: x.permute(axes),
    "pi": math.pi,
    "positive": snapshot,
    "pow": _pow,
    "prod": _in_dtype(reductions.prod),
    "real": snapshot,
    "reshape": lambda x, /, shape, *, copy=None: x.reshape(shape),
    "result_type": _result_type,
    "searchsorted": lambda x, values, /, *, side="left", sorter=None: ordering.searchsorted(
        x if sorter is None else x[sorter], values, side
    ),
    "signbit": _signbit,
    "sort": lambda x, /, *, axis=-1, descending=False, stable=True: x.sort(axis, descending),
    "std": lambda x, /, *, correction=0, **options: x.std(ddof=correction, **options),
    "sum": _in_dtype(reductions.sum),
    "take": lambda x, indices, /, *, axis=None: x[*[slice(None)] * _only_axis(x, axis), indices],
    "unstack": lambda x, /, *, axis=0: tuple(x.moveaxis(axis, 0)),
    "var": lambda x, /, *, correction=0, **options: x.var(ddof=correction, **options),
    "zeros_like": lambda x, /, **options: _full_like(x, 0, **options),
}


def _module(name: str, members: dict[str, Any]) -> ModuleType:
    """These names hide built-ins, so they are not this file's own."""
    vars(module := ModuleType(name)).update(members)
    return module


_NAMESPACE = _module(
    __name__,
    {name: getattr(home, name) for home, names in _AS_SPELLED.items() for name in names.split()}
    | _RESPELLED
    | _DTYPES
    | {"linalg": _module(f"{__name__}.linalg", _LINALG)},
)


def namespace(version: str | None) -> ModuleType:
    if version not in (None, *_VERSIONS):
        raise ArgumentError(f"expected an api_version among {_VERSIONS}, got {version!r}")
    return _NAMESPACE
