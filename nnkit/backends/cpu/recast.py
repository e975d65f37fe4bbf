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


def recast(origins: Sequence[Array], results: Sequence[Array]) -> list[int]:
    """Fills the results, and gives the positions of those that hold an infinity or a NaN.

    Both sides are contiguous, and each has one dtype. Finite results have NumPy's bits, except
    from float64 to 16 bits, which rounds twice.
    """
    count, kernel = len(origins), calling("recast", origins[0].dtype, results[0].dtype)
    args = np.zeros(1 + 2 * count, np.int64)
    args[0], args[1 : 1 + count] = count, np.cumsum([origin.size for origin in origins])
    parts = spans(int(args[count]), threads.count)
    if len(parts) > pool.size:
        pool.grow(len(parts))
    task = address_of(_IMPORT + kernel), args.ctypes.data
    tasks = np.array([[*task, *part, len(parts)] for part in parts], np.int64)
    start, mailboxes = tasks.ctypes.data, pool.mailboxes if len(parts) > 1 else 0
    orders = np.array([start, start + tasks.nbytes, mailboxes], np.int64)
    function_of(calling("run_tasks"), ctypes.py_object)([*origins, *results, orders])
    marked: list[int] = np.flatnonzero(args[1 + count :]).tolist()
    return marked
