"""A graph as a table of tasks that one native call runs."""

import ctypes
from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from nnkit.backends.cpu import threads
from nnkit.backends.cpu.arrays import CPU
from nnkit.backends.cpu.interrupts import uninterrupted
from nnkit.backends.cpu.pool import pool
from nnkit.backends.cpu.table import REQUIRE_UNSHARED, TAKE_GIL, Table
from nnkit.backends.cpu.tasks import TASK_BYTES
from nnkit.backends.cpu.workspace import Workspace, allocator_for
from nnkit.graph.layouts import base_of, layout_of
from nnkit.graph.nodes import CHECK, Graph, Node, describe
from nnkit.graph.orders import outputs_as_they_lie
from nnkit.graph.primitives import Array, Kind
from nnkit.graph.schedule import lay_out, optimize


class Owner:
    """Whoever holds a plan's inputs. `failures` make the error of each check from its evidence."""

    def __init__(self, failures: Sequence[Callable[..., Exception]]) -> None:
        self.failures = failures

    def unshare(self, inputs: list[Array]) -> None:
        """Replaces each written input that has a holder besides its owner and this list."""
        raise NotImplementedError

    def complete(self, target: Node, value: Array) -> None:
        """Makes a write that came before a failed check."""
        raise NotImplementedError


class Plan:
    def __init__(self, graph: Graph, workspace: Workspace, owner: Owner) -> None:
        graph, self._orders = outputs_as_they_lie(optimize(graph))
        self._graph, self._memory = lay_out(graph)
        self._workspace, self._owner = workspace, owner
        self._outputs = [(allocator_for(x.nbytes), x.shape, x.dtype) for x in graph.outputs]
        self._constants = [node.params["value"] for node in self._memory.constants]
        self._table = Table(self._graph, self._memory, threads.count)

    def run(self, arrays: list[Array]) -> list[Array]:
        """Returns new arrays, and overwrites the inputs that the graph writes.

        `arrays` holds the inputs, laid out as the graph says, and is used up.
        """
        table = self._table
        if table.threads != threads.count:
            table = self._table = Table(self._graph, self._memory, threads.count)
        if table.parts > pool.size:
            pool.grow(table.parts)
        arena = self._workspace.arena
        if len(arena) < table.arena_bytes:
            arena = self._workspace.grow(table.arena_bytes)
        outputs = []
        for allocate, shape, dtype in self._outputs:
            outputs.append(allocate(shape, dtype))
        arrays += [*outputs, *self._constants, arena, table.orders]
        if table.pauses_between_writes:
            with uninterrupted():
                self._finish(table, table.run(arrays), arrays)
        elif stopped := table.run(arrays):
            self._finish(table, stopped, arrays)
        for position, axes in self._orders:
            outputs[position] = outputs[position].transpose(axes)
        return outputs

    def _finish(self, table: Table, stopped: int, arrays: list[Array]) -> None:
        """Does what each task that stops needs Python for, and runs the tasks after it."""
        run = table.run
        while stopped:
            step, following = table.step_at(stopped), stopped + TASK_BYTES
            if step is TAKE_GIL:
                run = table.run_with_gil
            elif step is REQUIRE_UNSHARED:
                self._owner.unshare(arrays)
                following = stopped  # another thread may have taken the new ones already
            else:
                (node,) = step.nodes
                values = [self._view(operand, arrays) for operand in node.operands]
                if node.primitive is CHECK:
                    raise self._failure(node, [value.copy() for value in values])
                self._view(node, arrays)[...] = CPU.run(node.primitive, values, node.params)
            arrays[-1] = table.orders_from(following)
            stopped = run(arrays)

    def _failure(self, check: Node, values: list[Array]) -> Exception:
        pending = check.params["pending"]
        split = len(values) - len(pending)
        for target, value in zip(pending, values[split:], strict=True):
            self._owner.complete(target, value)
        number: int = check.params["number"]
        return self._owner.failures[number](*values[1:split])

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
                place = (
                    f" -> into {labels[base_of(step.laid[node])]}" if node in step.laid else place
                )
                lines.append(f"  {describe(node, labels)}{place}")
        lines.append(f"{len(self._memory.steps)} steps, {self._memory.arena_bytes} bytes of arena")
        return "\n".join(lines)

    def _describe_place(self, node: Node, labels: dict[Node, str]) -> str:
        array, offset = self._memory.places[node]
        if array < len(self._graph.inputs):
            return f" -> over {labels[self._graph.inputs[array]]}"
        return " -> returned" if node in self._graph.outputs else f" -> arena[{offset}:]"
