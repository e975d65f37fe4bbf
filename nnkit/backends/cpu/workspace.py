"""Memory for plans to work in."""

import ctypes
import threading
from math import prod

import numpy as np

from nnkit.graph.dtypes import DType
from nnkit.graph.memory import ALIGNMENT
from nnkit.graph.primitives import Array, Shape


def aligned_empty(shape: Shape, dtype: DType) -> Array:
    """An array that starts on a cache line. Views of it refer to it, not to the memory below."""
    size = prod(shape) * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return np.ndarray(shape, dtype, (ctypes.c_char * size).from_buffer(memory, start))


class Workspace(threading.local):
    """An arena for each thread, shared by the plans of one function and reused by every call."""

    def __init__(self) -> None:
        self._arena, self._size = np.empty(0, np.uint8), 0

    def arena(self, size: int) -> Array:
        if size > self._size:
            self._arena, self._size = aligned_empty((size,), np.dtype(np.uint8)), size
        return self._arena
