"""A short cut for casting small arrays, where a checked cast in tensor ops is all overhead."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnkit.backends.cpu.arrays import quiet
from nnkit.graph.dtypes import DType, is_floating, is_supported

_SMALL = 8192  # elements


def cast_if_safe(array: NDArray[Any], dtype: DType) -> NDArray[Any] | None:
    """A contiguous copy in `dtype`, or None unless it is plain to see that every value fits."""
    if array.dtype is dtype:
        return array.copy()
    signs = _signs_of_overflow(array.dtype, dtype)
    if not signs or array.size > _SMALL:
        return None
    copy: NDArray[Any] = quiet.run(array.astype, dtype, "C")
    # Searching bytes is several times faster than `isinf(copy).any()`. A false match does no harm.
    find = copy.tobytes().find
    return copy if find(signs[0]) < 0 and find(signs[1]) < 0 else None


@cache
def _signs_of_overflow(source: DType, target: DType) -> tuple[bytes, ...]:
    """The bytes of both infinities; or nothing, for a cast that can go wrong in other ways."""
    if not (is_supported(source) and is_floating(target)):
        return ()
    return tuple(np.array(infinity, target).tobytes() for infinity in (np.inf, -np.inf))
