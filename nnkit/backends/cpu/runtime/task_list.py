"""A plan's tasks for one thread count, in the memory that native code reads them from."""

import ctypes
from collections.abc import Sequence

import numpy as np

from nnkit.backends.cpu.lowering.steps import PAUSE, stages_of
from nnkit.backends.cpu.runtime.loader import address_of, function_of
from nnkit.backends.cpu.runtime.pool import pool
from nnkit.backends.cpu.tasks import (
    PARTS,
    TASK_BYTES,
    Fixed,
    Nested,
    Scratch,
    Task,
    calling,
    scratch_needed,
)
from nnkit.graph.ir import Graph
from nnkit.graph.layouts import Layout
from nnkit.graph.primitives import Array
from nnkit.graph.schedule.memory import Memory
from nnkit.graph.schedule.steps import Step

# Two steps that stand before the first write to an input.
TAKE_GIL, REQUIRE_UNSHARED = Step(None), Step(None)

_BRIEF = 1 << 18  # elements computed; such a plan is over before another thread could use the GIL


class TaskList:
    """Nothing in it changes, so threads may run it at once.

    If it `is_guarded`, inputs are overwritten with the GIL held, from the moment they are found
    unshared. So no other thread can take one and see it change.
    """

    def __init__(self, graph: Graph, memory: Memory, threads: int, is_guarded: bool) -> None:
        self.threads = threads
        stages = [(step, x) for step in memory.steps for x in stages_of(step, memory, threads)]
        self.parts = max((len(stage) for _, stage in stages), default=1)
        elements = sum(node.size for step in memory.steps for node in step.written)
        is_brief = self.parts == 1 and elements < _BRIEF

        written = [memory.places[target].array for target in graph.writes if is_guarded]
        self.pauses = any(x == [PAUSE] for _, x in stages)
        self.pauses_between_writes = False
        for position, (step, _) in enumerate(stages):
            if any(memory.places[node].array in written for node in step.stored):
                guard = [(REQUIRE_UNSHARED, [Task(calling("is_shared"), written, 0, len(written))])]
                self.pauses_between_writes = any(x == [PAUSE] for _, x in stages[position:])
                stages[position:position] = guard if is_brief else [(TAKE_GIL, [PAUSE]), *guard]
                break

        self.steps = [step for step, stage in stages for _ in stage]  # of each task
        self._tasks = _Tasks([stage for _, stage in stages], memory)
        self._start, self._end = self._tasks.start, self._tasks.end
        self.arena_bytes = self._tasks.arena_bytes
        self.orders = self.orders_from(self._start)

        if threads > 1:  # a larger batch would need these, and should have nothing to compile
            address_of(PAUSE.source)
            address_of(calling("worker_loop"))
        self.run, self.run_with_gil = (
            function_of(calling("run_tasks"), ctypes.py_object, keeps_gil=keeps)
            for keeps in (is_brief, True)
        )

    def orders_from(self, task: int) -> Array:
        """What tells the native loop to run the tasks from that address on."""
        return np.array([task, self._end, pool.mailboxes if self.parts > 1 else 0], np.int64)

    def step_at(self, task: int) -> Step:
        return self.steps[(task - self._start) // TASK_BYTES]


class _Tasks:
    """Tasks and their blocks, as words."""

    def __init__(self, stages: Sequence[Sequence[Task]], memory: Memory) -> None:
        self._memory = memory
        self._bodies: dict[int, _Tasks] = {}
        tasks = [(task, len(stage)) for stage in stages for task in stage]
        parts, self._scratch_bytes = scratch_needed(task for task, _ in tasks)
        self.arena_bytes = memory.arena_bytes + parts * self._scratch_bytes

        rows: list[list[int]] = []
        words: list[int] = []
        for task, count in tasks:
            rows.append([address_of(task.source), len(words), task.first, task.last, count])
            for item in task.args:
                words += self._words(item)
        self._args = np.array(words, np.int64)
        self._rows = np.array(rows, np.int64).reshape(-1, PARTS + 1)
        self._rows[:, 1] = self._args.ctypes.data + self._rows[:, 1] * self._args.itemsize
        self.start = self._rows.ctypes.data
        self.end = self.start + self._rows.nbytes

    def _words(self, item: int | Layout | Scratch | Fixed | Nested) -> Sequence[int]:
        match item:
            case Layout():
                return self._memory.locate(item)
            case Scratch():
                offset = self._memory.arena_bytes + item.part * self._scratch_bytes
                return self._memory.arena, offset
            case Fixed():
                return -1, item.constant.params["value"].ctypes.data
            case Nested():
                if id(item) not in self._bodies:
                    self._bodies[id(item)] = _Tasks([[x] for x in item.tasks], item.memory)
                return self._bodies[id(item)].start, self._bodies[id(item)].end
        return [item]
