"""A graph as a list of tasks that one native call runs."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import as_strided

from nnkit.backends import threads
from nnkit.backends.allocation import Workspace, allocator_for
from nnkit.backends.cpu.runtime.pool import pool
from nnkit.backends.cpu.runtime.task_list import REQUIRE_UNSHARED, TAKE_GIL, TaskList
from nnkit.backends.cpu.tasks import TASK_BYTES
from nnkit.backends.numpy_executor import CPU
from nnkit.backends.plans import CPU_TARGET, Owner, in_words
from nnkit.graph.ir import CHECK, Graph, Node
from nnkit.graph.layouts import layout_of
from nnkit.graph.passes.memory_order import outputs_as_they_lie
from nnkit.graph.pipeline import lay_out, optimize
from nnkit.graph.primitives import Array
from nnkit.interrupts import atomic


class Plan:
    """Unless it `is_guarded`, its caller sees to it that no input that it overwrites is shared."""

    def __init__(
        self, graph: Graph, workspace: Workspace, owner: Owner, is_guarded: bool = True
    ) -> None:
        graph, self._orders = outputs_as_they_lie(optimize(graph, CPU_TARGET))
        self._graph, self._memory = lay_out(graph)
        self._workspace, self._owner = workspace, owner
        self._outputs = [(allocator_for(x.nbytes), x.shape, x.dtype) for x in graph.outputs]
        self._constants = [node.params["value"] for node in self._memory.constants]
        self._list_tasks = partial(TaskList, self._graph, self._memory, is_guarded=is_guarded)
        self._task_list = self._list_tasks(threads.count)
        self.pauses = self._task_list.pauses

    def run(self, arrays: list[Array]) -> list[Array]:
        """Returns new arrays, and overwrites the inputs that the graph writes.

        `arrays` holds the inputs, laid out as the graph says, and is used up.
        """
        tasks, arena = self._task_list, self._workspace.arena
        if (
            tasks.threads != threads.count
            or tasks.parts > pool.size
            or len(arena) < tasks.arena_bytes
        ):
            tasks, arena = self._resources()
        outputs = []
        for allocate, shape, dtype in self._outputs:
            outputs.append(allocate(shape, dtype))
        arrays += [*outputs, *self._constants, arena, tasks.orders]
        if tasks.pauses_between_writes:
            with atomic():
                self._finish(tasks, tasks.run(arrays), arrays)
        elif stopped := tasks.run(arrays):
            self._finish(tasks, stopped, arrays)
        for position, axes in self._orders:
            outputs[position] = outputs[position].transpose(axes)
        return outputs

    def prepared(self, inputs: list[Array]) -> Callable[[], int]:
        """`run` as a C call that keeps the GIL, for a plan with no outputs that never `pauses`."""
        tasks, arena = self._resources()
        return partial(tasks.run_with_gil, [*inputs, *self._constants, arena, tasks.orders])

    def _resources(self) -> tuple[TaskList, Array]:
        """The tasks for the present count of threads, and their arena. It starts those threads."""
        tasks, arena = self._task_list, self._workspace.arena
        if tasks.threads != threads.count:
            tasks = self._task_list = self._list_tasks(threads.count)
        if tasks.parts > pool.size:
            pool.grow(tasks.parts)
        if len(arena) < tasks.arena_bytes:
            arena = self._workspace.grow(tasks.arena_bytes)
        return tasks, arena

    def _finish(self, tasks: TaskList, stopped: int, arrays: list[Array]) -> None:
        """Does what each task that stops needs Python for, and runs the tasks after it."""
        run = tasks.run
        while stopped:
            step, following = tasks.step_at(stopped), stopped + TASK_BYTES
            if step is TAKE_GIL:
                run = tasks.run_with_gil
            elif step is REQUIRE_UNSHARED:
                self._owner.unshare(arrays)
                following = stopped  # another thread may have taken the new ones already
            else:
                (node,) = step.nodes
                values = [self._view(operand, arrays) for operand in node.operands]
                if node.primitive is CHECK:
                    raise self._owner.fail(node, [value.copy() for value in values])
                self._view(node, arrays)[...] = CPU.run(node.primitive, values, node.params)
            arrays[-1] = tasks.orders_from(following)
            stopped = run(arrays)

    def _view(self, node: Node, arrays: Sequence[Array]) -> Array:
        """The node's value where it lies. Valid only while `arrays` is."""
        if node.size == 0:
            return np.empty(node.shape, node.dtype)
        layout, itemsize = layout_of(node), node.dtype.itemsize
        array, offset = self._memory.locate(layout)
        first = (ctypes.c_char * itemsize).from_address(arrays[array].ctypes.data + offset)
        strides = [stride * itemsize for stride in layout.strides]
        bits = as_strided(np.frombuffer(first, f"u{itemsize}"), node.shape, strides)  # type: ignore[call-overload]
        return bits.view(node.dtype)

    def __str__(self) -> str:
        return in_words(self._graph, self._memory, self._task_list.steps.count)
