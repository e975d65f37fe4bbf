"""A multi-tensor cast: many floating arrays in one native call, on every core."""

import ctypes
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from nnkit.backends import threads
from nnkit.backends.cpu.runtime.loader import address_of, function_of
from nnkit.backends.cpu.runtime.pool import pool
from nnkit.backends.cpu.tasks import TASK_BYTES, PackedTask, RecastArgs, calling, parts_for
from nnkit.graph.primitives import Array


def recast(inputs: Sequence[Array], results: Sequence[Array]) -> list[int]:
    """Fills the results, and gives the positions of those that hold an infinity or a NaN.

    Both sides are contiguous, and each has one dtype. Finite results have NumPy's bits, except
    from float64 to 16 bits, which rounds twice.
    """
    ends, marks = table = np.zeros((2, len(inputs)), np.int64)
    ends[:], at = list(accumulate(x.size for x in inputs)), table.ctypes.data
    args = RecastArgs(len(inputs), ends=at, marks=at + ends.nbytes)
    kernel = address_of(calling("recast", inputs[0].dtype, results[0].dtype))
    parts = parts_for(int(ends[-1]), threads.count)
    if parts > pool.size:
        pool.grow(parts)
    task = np.array([*PackedTask(kernel, TASK_BYTES, int(ends[-1]), parts), *args], np.int64)
    run_args = pool.run_args(start := task.ctypes.data, start + TASK_BYTES, parts)
    function_of(calling("run_tasks"), ctypes.py_object)([*inputs, *results, run_args])
    marked: list[int] = marks.nonzero()[0].tolist()
    return marked
