"""Checked casts of NumPy arrays, which in tensor ops would take several passes and many calls."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnkit.backends.allocation import allocator_for
from nnkit.backends.devices import kernels_allowed
from nnkit.backends.numpy_executor import quiet
from nnkit.checkpoint.casting import cast_block, cast_natively
from nnkit.graph.dtypes import FLOAT64, DType, is_floating, is_half, is_supported

_SMALL = 8192  # elements
MANY = 1 << 21  # elements in all; NumPy casts fewer before a kernel has been loaded


def cast_all(arrays: Mapping[str, NDArray[Any]], dtype: DType) -> list[NDArray[Any]]:
    """NumPy's casts of contiguous arrays that share a floating dtype.

    Raises `PrecisionError`, with the array's name, if a finite value would overflow.
    """
    sources = list(arrays.values())
    rounds_twice = is_half(dtype) and sources[0].dtype == FLOAT64
    if sum(source.size for source in sources) >= MANY and kernels_allowed() and not rounds_twice:
        results = [allocator_for(x.size * dtype.itemsize)(x.shape, dtype) for x in sources]
        return cast_natively(list(arrays), sources, results)
    return [
        cast_block(array, dtype, name) if (quick := cast_if_safe(array, dtype)) is None else quick
        for name, array in arrays.items()
    ]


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
