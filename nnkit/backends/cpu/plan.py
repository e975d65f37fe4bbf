"""A graph as a table of tasks that one native call runs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnkit.backends.cpu import blas, threads
from nnkit.backends.cpu.kernels import address_of, function_of
from nnkit.backends.cpu.lowering import stages_of
from nnkit.backends.cpu.pool import pool
from nnkit.backends.cpu.products import uses_blas
from nnkit.backends.cpu.tasks import TASK_BYTES, calling
from nnkit.backends.cpu.workspace import Workspace
from nnkit.graph.fusion import Step
from nnkit.graph.layouts import Layout, layout_of
from nnkit.graph.nodes import Graph, Node, describe
from nnkit.graph.primitives import Array, Kind
from nnkit.graph.schedule import schedule


class CheckFailed(Exception):
    """The run stopped at `check`. `values` are copies of its operands."""

    def __init__(self, check: Node, values: list[Array]) -> None:
        self.check, self.values = check, values


class _Table(NamedTuple):
    """The tasks for one thread count. Nothing in it changes, so threads may run it at once."""

    threads: int
    start: int
    end: int
    parts: int
    uses_blas: bool
    steps: list[Step]  # of each task
    memory: tuple[NDArray[Any], NDArray[Any]]  # what the addresses point into


class Plan:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._memory = schedule(graph)
        self._outputs = [(node.shape, node.dtype) for node in graph.outputs]
        self._constants = [node.params["value"] for node in self._memory.constants]
        self._run_tasks = function_of(calling("run_tasks"))
        self._table = self._lay_out(threads.count)

    def run(self, inputs: Sequence[Array], workspace: Workspace) -> list[Array]:
        """Returns new arrays, and overwrites the inputs that the graph writes.

        The inputs must be contiguous, and have the shapes and dtypes that were traced.
        """
        table = self._table
        if table.threads != threads.count:
            table = self._table = self._lay_out(threads.count)
        outputs = [np.empty(shape, dtype) for shape, dtype in self._outputs]
        arrays = (*inputs, *outputs, *self._constants, workspace.arena(self._memory.arena_bytes))
        board = pool.board(table.parts) if table.parts > 1 else 0
        if table.uses_blas:
            with blas.single_threaded:
                failed = self._run_tasks(table.start, table.end, id(arrays), board)
        else:
            failed = self._run_tasks(table.start, table.end, id(arrays), board)
        if failed:
            (check,) = table.steps[(failed - table.start) // TASK_BYTES].nodes
            raise CheckFailed(check, [self._fetch(operand, arrays) for operand in check.operands])
        return outputs

    def _lay_out(self, count: int) -> _Table:
        words: list[int] = []
        rows, steps, any_blas = [], [], False
        for step in self._memory.steps:
            for stage in stages_of(step, count):
                for task in stage:
                    rows.append(
                        [address_of(task.source), len(words), task.first, task.last, len(stage)]
                    )
                    steps.append(step)
                    any_blas |= uses_blas(task)
                    for item in task.block:
                        words += self._locate(item) if isinstance(item, Layout) else [item]
        blocks, tasks = np.array(words, np.int64), np.array(rows, np.int64).reshape(-1, 5)
        tasks[:, 1] = blocks.ctypes.data + tasks[:, 1] * blocks.itemsize
        start, parts = tasks.ctypes.data, max((row[-1] for row in rows), default=1)
        return _Table(count, start, start + tasks.nbytes, parts, any_blas, steps, (tasks, blocks))

    def _locate(self, layout: Layout) -> tuple[int, int]:
        array, offset = self._memory.places[layout.base]
        return array, offset + layout.offset * layout.base.dtype.itemsize

    def _fetch(self, node: Node, arrays: Sequence[Array]) -> Array:
        if node.size == 0:
            return np.empty(node.shape, node.dtype)
        layout = layout_of(node)
        array, offset = self._locate(layout)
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
