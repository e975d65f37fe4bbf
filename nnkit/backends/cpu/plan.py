"""A graph as a table of tasks that one native call runs."""

import ctypes
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from nnkit.backends.cpu import blas, threads
from nnkit.backends.cpu.kernels import address_of, function_of
from nnkit.backends.cpu.lowering import stages_of
from nnkit.backends.cpu.pool import pool
from nnkit.backends.cpu.products import uses_blas
from nnkit.backends.cpu.tasks import PARTS, TASK_BYTES, calling
from nnkit.backends.cpu.workspace import Workspace
from nnkit.graph.fusion import Step
from nnkit.graph.layouts import Layout, layout_of
from nnkit.graph.memory import Memory
from nnkit.graph.nodes import Graph, Node, describe
from nnkit.graph.primitives import Array, Kind
from nnkit.graph.schedule import schedule


class Owner(Protocol):
    """Whoever holds a plan's inputs."""

    def unshare(self, inputs: list[Array]) -> None:
        """Replaces each written input that has a holder besides its owner and this list."""

    def failure(self, check: Node, values: list[Array]) -> Exception:
        """What to raise for a run that stopped at `check`, whose operands had these values."""


class _Table:
    """The tasks for one thread count. Nothing in it changes, so threads may run it at once.

    The first task checks that the written inputs are not shared.
    """

    def __init__(self, graph: Graph, memory: Memory, threads: int) -> None:
        self.threads, self.steps = threads, [Step(None)]
        words = [memory.places[target].array for target in graph.writes]
        rows, any_blas = [[address_of(calling("is_shared")), 0, 0, len(words), 1]], False
        for step in memory.steps:
            for stage in stages_of(step, threads):
                for task in stage:
                    kernel = address_of(task.source)
                    rows.append([kernel, len(words), task.first, task.last, len(stage)])
                    self.steps.append(step)
                    any_blas |= uses_blas(task)
                    for item in task.block:
                        words += memory.locate(item) if isinstance(item, Layout) else [item]
        self._blocks, self._tasks = np.array(words, np.int64), np.array(rows, np.int64)
        self._tasks[:, 1] = self._blocks.ctypes.data + self._tasks[:, 1] * self._blocks.itemsize
        self.parts = max(row[PARTS] for row in rows)
        self.start = self._tasks.ctypes.data
        board = pool.board if self.parts > 1 else 0
        self.orders = np.array([self.start, self.start + self._tasks.nbytes, board], np.int64)
        run = function_of(calling("run_tasks"), ctypes.py_object)
        self.run = blas.single_threaded(run) if any_blas else run


class Plan:
    def __init__(self, graph: Graph, workspace: Workspace, owner: Owner) -> None:
        self._graph, self._memory = schedule(graph)
        self._workspace, self._owner = workspace, owner
        self._outputs = [(node.shape, node.dtype) for node in graph.outputs]
        self._constants = [node.params["value"] for node in self._memory.constants]
        self._arena_bytes = self._memory.arena_bytes
        self._table = _Table(self._graph, self._memory, threads.count)

    def run(self, arrays: list[Array]) -> list[Array]:
        """Returns new arrays, and overwrites the inputs that the graph writes.

        `arrays` holds the inputs, contiguous and with the shapes and dtypes that were traced, and
        is used up.
        """
        table = self._table
        if table.threads != threads.count:
            table = self._table = _Table(self._graph, self._memory, threads.count)
        if table.parts > 1:
            pool.summon(table.parts)
        arena = self._workspace.arena
        if len(arena) < self._arena_bytes:
            arena = self._workspace.grow(self._arena_bytes)
        outputs = []
        for shape, dtype in self._outputs:
            outputs.append(np.empty(shape, dtype))
        arrays += [*outputs, *self._constants, arena, table.orders]
        failed = table.run(arrays)
        if failed:
            self._recover(table, failed, arrays)
        return outputs

    def _recover(self, table: _Table, failed: int, arrays: list[Array]) -> None:
        if failed == table.start:
            self._owner.unshare(arrays)
            arrays[-1] = table.orders + np.array([TASK_BYTES, 0, 0])
            failed = table.run(arrays)
        if failed:
            (check,) = table.steps[(failed - table.start) // TASK_BYTES].nodes
            raise self._owner.failure(check, [self._fetch(x, arrays) for x in check.operands])

    def _fetch(self, node: Node, arrays: Sequence[Array]) -> Array:
        if node.size == 0:
            return np.empty(node.shape, node.dtype)
        layout = layout_of(node)
        array, offset = self._memory.locate(layout)
        strides = [stride * node.dtype.itemsize for stride in layout.strides]
        memory = arrays[array].reshape(-1).view(np.uint8)
        return np.ndarray(node.shape, node.dtype, memory, offset, strides).copy()

    def __str__(self) -> str:
        labels = self._graph.labels()
        lines = [
            describe(node, labels)
            for node in self._graph.nodes
            if node.kind in (Kind.SOURCE, Kind.VIEW)
        ]
        for number, step in enumerate(self._memory.steps):
            lines.append(f"step {number}, in {self._table.steps.count(step)} task(s):")
            for node in step.nodes:
                labels.setdefault(node, f"v{len(labels)}")
                place = self._describe_place(node, labels) if node in step.stored else ""
                lines.append(f"  {describe(node, labels)}{place}")
        lines.append(f"{len(self._memory.steps)} steps, {self._memory.arena_bytes} bytes of arena")
        return "\n".join(lines)

    def _describe_place(self, node: Node, labels: dict[Node, str]) -> str:
        array, offset = self._memory.places[node]
        if array < len(self._graph.inputs):
            return f" -> over {labels[self._graph.inputs[array]]}"
        return " -> returned" if node in self._graph.outputs else f" -> arena[{offset}:]"
