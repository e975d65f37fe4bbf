"""Fresh memory for many arrays at once, where faulting small pages in would cost most of the time.

It is `ctypes` memory, so an array on it counts as standalone, and a field may take it as it is.
"""

import ctypes
import mmap
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np

from nnkit.graph.dtypes import DType
from nnkit.graph.primitives import Array

SMALL = 1 << 17  # bytes; smaller arrays share their memory with their neighbours
SHARED = 1 << 22  # bytes that they share, which stay in use for as long as any of them does
_LINE = 64
_page_offsets = count(0, 21 * _LINE)  # arrays that a kernel walks together should not start alike


def reserve(size: int) -> Any:
    """Reserve all before writing to any, so that neighbouring pieces can share huge pages."""
    if size < SMALL:
        return window_on(np.empty(size, np.uint8))
    offset = next(_page_offsets) % mmap.PAGESIZE
    memory = mmap.mmap(-1, size + offset, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return window_on(memory, offset)


def window_on(memory: Any, offset: int = 0) -> Any:
    return (ctypes.c_char * (len(memory) - offset)).from_buffer(memory, offset)


def empties_like(models: Sequence[Array], dtype: DType) -> list[Array]:
    """An array of `dtype` in the shape of each model."""
    sizes = [-(-model.size * dtype.itemsize // _LINE) * _LINE for model in models]
    left = sum(size for size in sizes if size < SMALL)
    arrays, shared, used = [], reserve(0), 0
    for model, size in zip(models, sizes, strict=True):
        if size >= SMALL:
            arrays.append(np.ndarray(model.shape, dtype, reserve(size)))
            continue
        if used + size > len(shared):
            shared, used = reserve(min(left, SHARED)), 0
        arrays.append(np.ndarray(model.shape, dtype, shared, used))
        used, left = used + size, left - size
    return arrays
