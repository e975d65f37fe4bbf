"""The dtypes that tensors may have, and how two of them combine."""

from functools import cache, lru_cache
from typing import Any, TypeAlias

import numpy as np

from nnkit.errors import DTypeError, PrecisionError
from nnkit.interrupts import imported

DType: TypeAlias = np.dtype[Any]
DTypeLike: TypeAlias = str | DType | type

BOOL: DType = np.dtype(np.bool_)
INT64: DType = np.dtype(np.int64)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

NAMES = (
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "bfloat16", "float32", "float64"),
)


@cache
def as_dtype(spec: DTypeLike) -> DType:
    """The tensor dtype that `spec` names, in this machine's byte order."""
    # Strings must be exact: "float" is 64 bits wide in NumPy and 32 in PyTorch.
    name = np.dtype(spec).name if isinstance(spec, np.dtype | type) else spec
    if name not in NAMES:
        advice = (
            "a shape is one tuple, as in zeros((2, 3))"
            if isinstance(name, int)
            else 'write a dtype or a device as a string, such as "float32" or "cpu"'
        )
        raise DTypeError(f"expected a dtype among {', '.join(NAMES)}; got {name!r}: {advice}")
    return dtype_named(name)


def dtype_named(name: str) -> DType:
    if name.startswith(("bfloat", "float8")):
        ml_dtypes = imported("ml_dtypes")  # slower than NumPy, so only those who need it pay
        extended: DType = np.dtype(getattr(ml_dtypes, name))
        return extended
    return np.dtype(name)


@cache
def is_supported(dtype: DType) -> bool:
    return dtype.name in NAMES


def is_floating(dtype: DType) -> bool:
    """For a supported dtype. NumPy does not count bfloat16 as floating."""
    return dtype.kind not in "biu"


def is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and dtype.kind not in "iu"


def is_bfloat16(dtype: DType) -> bool:
    return is_half(dtype) and dtype != FLOAT16


@cache
def promote(first: DType, second: DType) -> DType:
    """The dtype in which two tensors combine. An integer never widens a float."""
    if first == second:
        return first
    if (is_floating(first)) != (is_floating(second)):
        return first if is_floating(first) else second
    if is_floating(first):
        return FLOAT64 if FLOAT64 in (first, second) else FLOAT32
    common: DType = np.promote_types(first, second)
    if is_floating(common):
        raise DTypeError(f"no integer dtype holds both {first} and {second}; convert one with .to")
    return common


def largest(dtype: DType) -> float:
    """The largest finite value of a floating dtype."""
    return (2 - 2**-7) * 2.0**127 if is_bfloat16(dtype) else float(np.finfo(dtype).max)


@lru_cache(256)
def values_within(low: float, high: float, dtype: DType) -> tuple[float, float]:
    """The least and the greatest value of a floating dtype from `low` up to, but not at, `high`."""
    if low > high:
        least, greatest = values_within(-low, -high, dtype)
        return -greatest, -least
    with np.errstate(all="ignore"):
        first, last, up, down = np.array([low, high, np.inf, -np.inf], dtype)
        first = np.nextafter(first, up) if float(first) < low < high else first
        last = np.nextafter(last, down) if float(last) >= high > low else last
    if not first <= last:
        raise PrecisionError(f"{dtype} has no value from {low} up to {high}; use a wider dtype")
    return float(first), float(last)


def sum_dtype(dtype: DType) -> DType:
    """The dtype of a sum or product of `dtype` values: bools and integers give 64 bits."""
    return dtype if is_floating(dtype) or dtype == UINT64 else INT64


def working_dtype(dtype: DType) -> DType:
    """The floating dtype in which sums, products and norms of `dtype` values are computed."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32
