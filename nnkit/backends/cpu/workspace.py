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
    memory: Array = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    window: Array = (ctypes.c_char * size).from_buffer(memory, start)
    return np.ndarray(shape, dtype, window)


class Workspace(threading.local):
    """An arena for each thread, shared by the plans of one function and reused by every call."""

    def __init__(self) -> None:
        self.arena: Array = np.empty(0, np.uint8)

    def grow(self, size: int) -> Array:
        self.arena = aligned_empty((size,), self.arena.dtype)
        return self.arena
