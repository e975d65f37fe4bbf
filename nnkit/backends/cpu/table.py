"""A plan's tasks for one thread count, in the memory that native code reads them from."""

import ctypes
from collections.abc import Callable

import numpy as np

from nnkit.backends.cpu import blas
from nnkit.backends.cpu.kernels import address_of, function_of
from nnkit.backends.cpu.lowering import PAUSE, stages_of
from nnkit.backends.cpu.pool import pool
from nnkit.backends.cpu.products import uses_blas
from nnkit.backends.cpu.tasks import PARTS, TASK_BYTES, Task, calling
from nnkit.graph.fusion import Step
from nnkit.graph.layouts import Layout
from nnkit.graph.memory import Memory
from nnkit.graph.nodes import Graph
from nnkit.graph.primitives import Array

# Two steps that stand before the first write to an input.
TAKE_GIL, REQUIRE_UNSHARED = Step(None), Step(None)

_BRIEF = 1 << 18  # elements computed; such a plan is over before another thread could use the GIL


class Table:
    """Nothing in it changes, so threads may run it at once.

    Inputs are overwritten with the GIL held, from the moment they are found unshared. So no other
    thread can take one and see it change.
    """

    def __init__(self, graph: Graph, memory: Memory, threads: int) -> None:
        self.threads = threads
        stages = [(step, x) for step in memory.steps for x in stages_of(step, memory, threads)]
        self.parts = max((len(stage) for _, stage in stages), default=1)
        elements = sum(node.size for step in memory.steps for node in step.stored)
        is_brief = self.parts == 1 and elements < _BRIEF

        written = [memory.places[target].array for target in graph.writes]
        for position, (step, _) in enumerate(stages):
            if any(memory.places[node].array in written for node in step.stored):
                guard = [(REQUIRE_UNSHARED, [Task(calling("is_shared"), written, 0, len(written))])]
                stages[position:position] = guard if is_brief else [(TAKE_GIL, [PAUSE]), *guard]
                break

        rows: list[list[int]] = []
        words: list[int] = []
        self.steps = [step for step, stage in stages for _ in stage]  # of each task
        for _, stage in stages:
            for task in stage:
                rows.append(
                    [address_of(task.source), len(words), task.first, task.last, len(stage)]
                )
                for item in task.block:
                    words += memory.locate(item) if isinstance(item, Layout) else [item]
        self._blocks = np.array(words, np.int64)
        self._tasks = np.array(rows, np.int64).reshape(-1, PARTS + 1)
        self._tasks[:, 1] = self._blocks.ctypes.data + self._tasks[:, 1] * self._blocks.itemsize
        self._start = self._tasks.ctypes.data
        self._end = self._start + self._tasks.nbytes
        self.orders = self.orders_from(self._start)

        any_blas = any(uses_blas(task) for _, stage in stages for task in stage)
        self.run, self.run_with_gil = (_runner(keeps, any_blas) for keeps in (is_brief, True))

    def orders_from(self, task: int) -> Array:
        """What tells the native loop to run the tasks from that address on."""
        return np.array([task, self._end, pool.board if self.parts > 1 else 0], np.int64)

    def step_at(self, task: int) -> Step:
        return self.steps[(task - self._start) // TASK_BYTES]


def _runner(keeps_gil: bool, any_blas: bool) -> Callable[[list[Array]], int]:
    run = function_of(calling("run_tasks"), ctypes.py_object, keeps_gil=keeps_gil)
    return blas.single_threaded(run) if any_blas else run
