"""A plan's task list for one thread count, packed into the memory that the scheduler reads."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnkit.backends.cpu.lowering.steps import PAUSE, stages_of
from nnkit.backends.cpu.runtime.loader import address_of, function_of
from nnkit.backends.cpu.runtime.pool import pool
from nnkit.backends.cpu.tasks import (
    TASK_BYTES,
    Axis,
    Nested,
    PackedTask,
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
    """A task list never changes, so several threads may run it at once.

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
        """The scheduler's arguments for running the tasks from that address on."""
        return pool.run_args(task, self._end, self.parts)

    def step_at(self, task: int) -> Step:
        return self.steps[(task - self._start) // TASK_BYTES]


class _Tasks:
    """Tasks and their arguments, packed into words."""

    def __init__(self, stages: Sequence[Sequence[Task]], memory: Memory) -> None:
        self._memory = memory
        self._bodies: dict[int, _Tasks] = {}
        tasks = [(task, len(stage)) for stage in stages for task in stage]
        parts, self._scratch_bytes = scratch_needed(task for task, _ in tasks)
        self.arena_bytes = memory.arena_bytes + parts * self._scratch_bytes

        self._words: list[int] = []
        starts = [self._pack(task.args) for task, _ in tasks]
        self._args = np.array(self._words, np.int64)
        base, size = self._args.ctypes.data, self._args.itemsize
        records = [
            PackedTask(address_of(task.source), base + start * size, task.first, task.last, parts)
            for (task, parts), start in zip(tasks, starts, strict=True)
        ]
        self._records = np.array(records, np.int64)
        self.start = self._records.ctypes.data
        self.end = self.start + self._records.nbytes

    def _pack(self, args: Sequence[Any]) -> int:
        """Appends the items of any lists, and then the arguments. Returns where those start."""
        lists = {n: self._pack(x) for n, x in enumerate(args) if type(x) is list}
        start = len(self._words)
        for n, x in enumerate(args):
            self._words += [lists[n] - start] if n in lists else self._encode(x)
        return start

    def _encode(self, item: int | Layout | Scratch | Nested | Axis) -> Sequence[int]:
        match item:
            case Layout():
                return self._memory.locate(item)
            case Scratch(part):
                return self._memory.arena, self._memory.arena_bytes + part * self._scratch_bytes
            case Nested():
                if id(item) not in self._bodies:
                    self._bodies[id(item)] = _Tasks([[x] for x in item.tasks], item.memory)
                return [self._bodies[id(item)].start]
        return item if isinstance(item, Axis) else [item]
