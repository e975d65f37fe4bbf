"""The checked narrowing cast: floats may round, and any other loss is a `PrecisionError`."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnkit.backends.numpy_executor import quiet
from nnkit.errors import PrecisionError
from nnkit.graph.dtypes import FLOAT16, DType, is_floating, is_half

FEW = 1 << 13  # elements; NumPy casts as many in the time of one native call


def lost_in_cast(values: Any, result: Any, isfinite: Callable[[Any], Any]) -> Any:
    """Where `result` does not stand for `values`. Both are arrays, or both are tensors."""
    if not is_floating(result.dtype):
        return (result.astype(values.dtype) != values) | ((result < 0) != (values < 0))
    lost = isfinite(values) & ~isfinite(result)
    if result.dtype.itemsize == 1:  # most float8 dtypes have no infinity, and give NaN for it
        lost |= (values == values) & (result != result)
    return lost


def misfit(
    name: str, value: object, dtype: object, fix: str = "use a wider dtype"
) -> PrecisionError:
    return PrecisionError(f"{name} holds {value}, which does not fit {dtype}; {fix}")


def narrowed(array: NDArray[Any], dtype: DType, name: str) -> NDArray[Any]:
    """A contiguous copy in `dtype`, or an error that calls the array `name`."""
    result: NDArray[Any] = quiet.run(array.astype, dtype, "C")
    if not _surely_fits(array, result):
        with np.errstate(all="ignore"):
            lost = lost_in_cast(array, result, np.isfinite)
        if lost.any():
            raise misfit(name, array[lost][0], dtype)
    return result


def _surely_fits(array: NDArray[Any], result: NDArray[Any]) -> bool:
    """One pass at most, where `lost_in_cast` takes five."""
    if _is_safe(array.dtype, dtype := result.dtype):
        return True
    if not (infinities := _infinities(dtype)):
        return False
    if result.size <= FEW:  # several times faster than `isinf`; a false match does no harm
        find = result.tobytes().find
        return find(infinities[0]) < 0 and find(infinities[1]) < 0
    if not is_half(dtype):
        return bool(quiet.run(np.isfinite, result).all())
    infinity = 0x7C00 if dtype == FLOAT16 else 0x7F80  # NumPy is slow on 16-bit floats
    positive, negative = result.view(np.int16).max(), result.view(np.uint16).max()
    return bool(positive < infinity and negative < 0x8000 + infinity)


@cache
def _is_safe(own: DType, wanted: DType) -> bool:
    if is_floating(own) and is_floating(wanted):  # `can_cast` is wrong about some float8 dtypes
        return own == wanted or wanted.itemsize >= max(own.itemsize, 4)
    return wanted.kind in "biu" and np.can_cast(own, wanted)


@cache
def _infinities(dtype: DType) -> tuple[bytes, ...]:
    """Their bytes; none for a dtype in which an overflow may give something else."""
    if not is_floating(dtype) or dtype.itemsize == 1:
        return ()
    return tuple(np.array(infinity, dtype).tobytes() for infinity in (np.inf, -np.inf))
