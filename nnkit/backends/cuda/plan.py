"""A graph as kernel launches and CuPy calls on one GPU, none of which waits for it.

The whole graph runs there, even what the program keeps on the host, such as counts of steps. Those
values go up in one staging buffer before the first launch, and come down in one after the last.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import accumulate, chain
from math import prod
from typing import Any

import numpy as np

from nnkit.backends.cuda.arrays import Cuda
from nnkit.backends.cuda.lowering import Action, Call, actions_of, call_back
from nnkit.backends.plans import (
    CUDA_TARGET,
    Owner,
    View,
    constant_arrays,
    in_words,
    symbolic_constants,
)
from nnkit.graph.dtypes import INT64
from nnkit.graph.ir import CHECK, CONSTANT, Graph
from nnkit.graph.layouts import Layout
from nnkit.graph.passes.memory_order import outputs_as_they_lie
from nnkit.graph.pipeline import lay_out, optimize
from nnkit.graph.primitives import Array
from nnkit.graph.schedule.memory import round_up
from nnkit.graph.sizes import Symbols
from nnkit.interrupts import atomic


class _Arenas(threading.local):
    arena: Array = None


class CudaPlan:
    def __init__(self, graph: Graph, symbols: Symbols, gpu: Cuda, owner: Owner) -> None:
        self.symbols, self.gpu, self.owner, self.arenas = symbols, gpu, owner, _Arenas()
        on_host = [node.device == "cpu" for node in (*graph.inputs, *graph.outputs)]
        with symbols.active(compares_forms=True):
            graph, self.orders = outputs_as_they_lie(optimize(graph, CUDA_TARGET, is_adopted=False))
            self.nodes = [*graph.inputs, *graph.outputs]
            self.graph, self.memory = graph, memory = lay_out(graph, runs_past_checks=True)
            self.actions = {step: actions_of(step, memory) for step in memory.steps}
            self.work = [self._located(x) for actions in self.actions.values() for x in actions]
            self.checks = {
                x.params["number"]: (x, [View.of(y, memory) for y in x.operands])
                for x in graph.nodes
                if x.primitive is CHECK
            }
        self._holds = symbols.evaluator(())

        # The staging buffer has the addresses, what comes back, and then what only goes up.
        self.hosted = [n for n, is_on_host in enumerate(on_host) if is_on_host]
        self.returning = [
            n for n in self.hosted if n >= len(graph.inputs) or self.nodes[n] in graph.writes
        ]
        self.hosted.sort(key=lambda n: n not in self.returning)
        with gpu.current():
            fixed = [x for x in memory.constants if x.primitive is CONSTANT]
            self.uploaded = {node: gpu.upload(node.params["value"]) for node in fixed}

    def _located(self, action: Action) -> Any:
        if isinstance(action, Call):
            return action._replace(nodes=[View.of(x, self.memory) for x in action.nodes])  # type: ignore[misc]
        words = [self.memory.locate(x) if isinstance(x, Layout) else [x] for x in action.args]
        return action._replace(args=[*chain(*words)])

    def bind(self, inputs: Sequence[Any]) -> "CudaBinding | None":
        """None if these sizes call for another plan."""
        return None if self._holds(*inputs) is None else CudaBinding(self, self.symbols.at(inputs))


class CudaBinding:
    """A plan for one value of each symbol."""

    def __init__(self, plan: CudaPlan, symbols: Symbols) -> None:
        self._plan, self._symbols, self._gpu, memory = plan, symbols, plan.gpu, plan.memory
        self._types = [(symbols.evaluated(x.shape), x.dtype) for x in plan.nodes]
        self._arena_bytes = symbols.evaluated(memory.arena_bytes)
        sizes = [prod(self._types[n][0]) * self._types[n][1].itemsize for n in plan.hosted]
        self._ends = list(accumulate(map(round_up, [(memory.arena + 2) * INT64.itemsize, *sizes])))
        self._starts = dict(zip(plan.hosted, self._ends, strict=False))
        values = constant_arrays(memory, iter(symbols.evaluated(symbolic_constants(memory))))
        with self._gpu.current():
            self._constants = [
                plan.uploaded[node] if node in plan.uploaded else self._gpu.upload(value)
                for node, value in zip(memory.constants, values, strict=True)
            ]
            self._work = [*map(self._prepared, symbols.evaluated(plan.work))]

    def _prepared(self, action: Any) -> Callable[[Array, Sequence[Any]], None]:
        """The action as a function of the staging buffer and the arrays' pointers."""
        if isinstance(action, Call):
            if action.function is call_back:
                run = partial(self._plan.owner.call_back, action.params["number"], self._symbols)
                action = action._replace(params={"run": run})
            return partial(self._call, action)
        args = self._gpu.upload(np.array(action.args, INT64))
        kernel, shape = self._gpu.kernel(action.source), ((action.grid,), (action.threads,))
        return lambda staging, _: kernel(*shape, (args, staging))

    def _call(self, call: Any, staging: Array, pointers: Sequence[Any]) -> None:
        failure = self._gpu.cupy.ndarray((), INT64, staging.data)
        arrays = [self._array(x, pointers) for x in call.nodes]
        call.function(self._gpu, failure, *arrays, **call.params)

    def _array(self, view: View, pointers: Sequence[Any]) -> Array:
        (array, offset), shape, dtype, strides = view
        return self._gpu.cupy.ndarray(shape, dtype, pointers[array] + offset, strides)

    def run(self, arrays: list[Array]) -> list[Array]:
        """Returns new arrays, and overwrites the inputs that the graph writes."""
        with atomic() if self._plan.graph.writes else nullcontext():
            return self._run(arrays)

    def _run(self, arrays: list[Array]) -> list[Array]:
        self._plan.owner.unshare(arrays)
        cupy, count, arenas = self._gpu.cupy, len(arrays), self._plan.arenas
        with self._gpu.current():
            for n, (shape, dtype) in enumerate(self._types[count:], count):
                arrays.append(None if n in self._starts else cupy.empty(shape, dtype))
            if arenas.arena is None or arenas.arena.size < self._arena_bytes:
                arenas.arena = cupy.empty(self._arena_bytes, np.uint8)
            staging, pointers = self._send([*arrays, *self._constants, arenas.arena])
            for work in self._work:
                work(staging, pointers)
            if self._plan.checks or self._plan.returning:
                self._receive(staging, pointers, arrays)
            outputs = arrays[count:]
            for position, axes in self._plan.orders:
                outputs[position] = outputs[position].transpose(axes)
        return outputs

    def _send(self, arrays: Sequence[Array]) -> tuple[Array, list[Any]]:
        contents = np.zeros(self._ends[-1], np.uint8)
        staging = self._gpu.cupy.empty(len(contents), np.uint8)
        pointers = [
            staging.data + self._starts[n] if n in self._starts else array.data
            for n, array in enumerate(arrays)
        ]
        contents.view(INT64)[1 : len(arrays) + 1] = [pointer.ptr for pointer in pointers]
        for n in self._starts:
            if arrays[n] is not None:
                self._within(contents, n)[...] = arrays[n]
        staging.set(contents)
        return staging, pointers

    def _receive(self, staging: Array, pointers: Sequence[Any], arrays: list[Array]) -> None:
        """Downloads the results. This is the only time that a call waits for the GPU."""
        contents = staging[: self._ends[len(self._plan.returning)]].get()
        if failure := int(contents.view(INT64)[0]):
            check, views = self._plan.checks[failure - 1]
            values = [self._array(x, pointers).get() for x in self._symbols.evaluated(views)]
            with self._symbols.bound():
                raise self._plan.owner.fail(check, values)
        for n in self._plan.returning:
            arrays[n] = self._within(contents, n).copy()
            if n < len(self._plan.graph.inputs):
                self._plan.owner.complete(n, arrays[n])

    def _within(self, contents: Array, position: int) -> Array:
        return np.ndarray(*self._types[position], contents, self._starts[position])

    def __str__(self) -> str:
        plan = self._plan
        with self._symbols.bound():
            steps = in_words(plan.graph, plan.memory, lambda step: len(plan.actions[step]))
        return f"{steps}, on {self._gpu.name}"
