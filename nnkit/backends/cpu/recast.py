"""Casts many floating arrays in one native call, on every core."""

import ctypes
from collections.abc import Sequence

import numpy as np

from nnkit.backends import threads
from nnkit.backends.cpu.runtime.loader import address_of, function_of
from nnkit.backends.cpu.runtime.pool import pool
from nnkit.backends.cpu.tasks import calling, spans
from nnkit.graph.primitives import Array

_IMPORT = "from nnkit.backends.cpu.kernels.recast import recast\n"


def recast(sources: Sequence[Array], results: Sequence[Array]) -> list[int]:
    """Fills the results, and gives the positions of those that hold an infinity or a NaN.

    Both sides are contiguous, and each has one dtype. Finite results have NumPy's bits, except
    from float64 to 16 bits, which rounds twice.
    """
    count, kernel = len(sources), calling("recast", sources[0].dtype, results[0].dtype)
    block = np.zeros(1 + 2 * count, np.int64)
    block[0], block[1 : 1 + count] = count, np.cumsum([source.size for source in sources])
    parts = spans(int(block[count]), threads.count)
    if len(parts) > pool.size:
        pool.grow(len(parts))
    task = address_of(_IMPORT + kernel), block.ctypes.data
    tasks = np.array([[*task, *part, len(parts)] for part in parts], np.int64)
    start, board = tasks.ctypes.data, pool.board if len(parts) > 1 else 0
    orders = np.array([start, start + tasks.nbytes, board], np.int64)
    function_of(calling("run_tasks"), ctypes.py_object)([*sources, *results, orders])
    marked: list[int] = np.flatnonzero(block[1 + count :]).tolist()
    return marked
