"""A graph as kernel launches and CuPy calls on one GPU, none of which waits for it.

The whole graph runs there, even what the program keeps on the host, such as counts of steps. Those
values go up in one staging buffer before the first launch, and come down in one after the last.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from nnkit.backends.cuda.arrays import Cuda
from nnkit.backends.cuda.codegen import Launch
from nnkit.backends.cuda.lowering import Action, Call, actions_of
from nnkit.backends.plans import CUDA_TARGET, Owner, in_words
from nnkit.graph.dtypes import INT64
from nnkit.graph.ir import CHECK, Graph, Node
from nnkit.graph.layouts import Layout, layout_of
from nnkit.graph.passes.memory_order import outputs_as_they_lie
from nnkit.graph.pipeline import lay_out, optimize
from nnkit.graph.primitives import Array
from nnkit.graph.schedule.memory import round_up
from nnkit.interrupts import atomic


class _Arenas(threading.local):
    arena: Array = None


class CudaPlan:
    def __init__(self, graph: Graph, gpu: Cuda, owner: Owner) -> None:
        self._gpu, self._owner, self._arenas = gpu, owner, _Arenas()
        on_host = [node.device == "cpu" for node in (*graph.inputs, *graph.outputs)]
        graph, self._orders = outputs_as_they_lie(optimize(graph, CUDA_TARGET))
        self._graph, memory = lay_out(graph, runs_past_checks=True)
        self._memory, self._nodes = memory, [*graph.inputs, *graph.outputs]
        self._checks = {x.params["number"]: x for x in self._graph.nodes if x.primitive is CHECK}

        # The staging buffer has the addresses, what comes back, and then what only goes up.
        hosted = [n for n, is_on_host in enumerate(on_host) if is_on_host]
        self._returning = [
            n for n in hosted if n >= len(graph.inputs) or self._nodes[n] in graph.writes
        ]
        hosted.sort(key=lambda n: n not in self._returning)
        sizes = [(memory.arena + 2) * INT64.itemsize, *(self._nodes[n].nbytes for n in hosted)]
        self._ends = list(accumulate(map(round_up, sizes)))
        self._starts = dict(zip(hosted, self._ends, strict=False))

        self._actions = {step: actions_of(step, memory) for step in memory.steps}
        with gpu.current():
            self._constants = [gpu.upload(node.params["value"]) for node in memory.constants]
            self._work = [self._prepared(x) for actions in self._actions.values() for x in actions]

    def _prepared(self, action: Action) -> Callable[[Array, Sequence[Any]], None]:
        """The action as a function of the staging buffer and the arrays' pointers."""
        if isinstance(action, Call):
            return partial(self._call, action)
        assert isinstance(action, Launch)
        words = [self._memory.locate(x) if isinstance(x, Layout) else [x] for x in action.args]
        args = self._gpu.upload(np.concatenate(words, dtype=INT64))
        kernel, shape = self._gpu.kernel(action.source), ((action.grid,), (action.threads,))
        return lambda staging, _: kernel(*shape, (args, staging))

    def _call(self, call: Call, staging: Array, pointers: Sequence[Any]) -> None:
        failure = self._gpu.cupy.ndarray((), INT64, staging.data)
        call.function(self._gpu, failure, *(self._view(x, pointers) for x in call.nodes))

    def _view(self, node: Node, pointers: Sequence[Any]) -> Array:
        layout = layout_of(node)
        array, offset = self._memory.locate(layout)
        strides = tuple(stride * node.dtype.itemsize for stride in layout.strides)
        return self._gpu.cupy.ndarray(node.shape, node.dtype, pointers[array] + offset, strides)

    def run(self, arrays: list[Array]) -> list[Array]:
        """Returns new arrays, and overwrites the inputs that the graph writes."""
        with atomic() if self._graph.writes else nullcontext():
            return self._run(arrays)

    def _run(self, arrays: list[Array]) -> list[Array]:
        self._owner.unshare(arrays)
        cupy, count = self._gpu.cupy, len(arrays)
        with self._gpu.current():
            for n, node in enumerate(self._nodes[count:], count):
                arrays.append(None if n in self._starts else cupy.empty(node.shape, node.dtype))
            if self._arenas.arena is None:
                self._arenas.arena = cupy.empty(self._memory.arena_bytes, np.uint8)
            staging, pointers = self._send([*arrays, *self._constants, self._arenas.arena])
            for work in self._work:
                work(staging, pointers)
            if self._checks or self._returning:
                self._receive(staging, pointers, arrays)
            outputs = arrays[count:]
            for position, axes in self._orders:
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
        contents = staging[: self._ends[len(self._returning)]].get()
        if failure := int(contents.view(INT64)[0]):
            check = self._checks[failure - 1]
            values = [self._view(operand, pointers).get() for operand in check.operands]
            raise self._owner.fail(check, values)
        for n in self._returning:
            arrays[n] = self._within(contents, n).copy()
            if n < len(self._graph.inputs):
                self._owner.complete(n, arrays[n])

    def _within(self, contents: Array, position: int) -> Array:
        node = self._nodes[position]
        return np.ndarray(node.shape, node.dtype, contents, self._starts[position])

    def __str__(self) -> str:
        steps = in_words(self._graph, self._memory, lambda step: len(self._actions[step]))
        return f"{steps}, on {self._gpu.name}"
