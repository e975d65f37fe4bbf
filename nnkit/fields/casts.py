"""A short cut for casting small arrays, where a checked cast in tensor ops is all overhead."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnkit.backends.cpu.arrays import quiet
from nnkit.graph.dtypes import DType, is_floating, is_supported, largest, promote

_SMALL = 8192  # elements; BLAS would wake its threads for a longer dot product


def cast_if_safe(array: NDArray[Any], dtype: DType) -> NDArray[Any] | None:
    """A contiguous copy in `dtype`, or None unless it is plain to see that every value fits."""
    if array.dtype is dtype:
        return array.copy()
    bound = _bound_on_squares(array.dtype, dtype)
    if bound is None or array.size > _SMALL:
        return None
    if bound and not float(quiet.run(np.vdot, array, array)) < bound:
        return None
    copy: NDArray[Any] = quiet.run(array.astype, dtype, "C")
    return copy


@cache
def _bound_on_squares(source: DType, target: DType) -> float | None:
    """A sum of squares below which nothing overflows: 0 if nothing can, None if unknown."""
    if not (is_supported(source) and source.isnative and is_floating(target)):
        return None
    if source.kind == "b" or (is_floating(source) and promote(source, target) == target):
        return 0.0
    return largest(target) ** 2 if source.kind == "f" and source.itemsize > 2 else None
