"""One trace, ready to run: it gathers the plan's inputs, and hands back its results."""

import sys
import threading
from contextlib import nullcontext
from operator import attrgetter
from typing import Any

import numpy as np

from nnkit.autograd.records import Record
from nnkit.autograd.tensor import Tensor
from nnkit.backends.cpu.plan import CheckFailed, Plan
from nnkit.backends.cpu.workspace import Workspace, aligned_empty
from nnkit.errors import Error
from nnkit.graph.nodes import evaluate
from nnkit.graph.primitives import Array
from nnkit.jit.outline import ARRAY, INTERIOR, TENSOR, UNTRACKED, Outline, join
from nnkit.jit.recording import Recording

_storage = attrgetter("_data")
_SOLE_HOLDER = max(map(sys.getrefcount, map(_storage, [Tensor(np.empty(0))])))
_COMPILED = Record(
    obstacle="gradients cannot flow back into a compiled function; call backward() inside it"
)


class Program:
    def __init__(self, recording: Recording, workspace: Workspace, writing: threading.Lock) -> None:
        trace = recording.trace
        self.plan = Plan(recording.graph)
        self._workspace, self._writing = workspace, writing if trace.writes else nullcontext()
        self._inputs = recording.graph.inputs
        self._fields, self._hosts = trace.fields, list(trace.hosts.values())
        self._written = [trace.fields[target] for target in trace.writes]
        self._failures, self._afterwards = trace.failures, trace.afterwards
        self._result, self._captured = recording.result, recording.captured
        self._returns_one = self._result[0] == TENSOR and self._captured[0] is None
        self._aligned = False

    def __call__(self, leaves: list[Any]) -> Any:
        inputs = [x if type(x) is np.ndarray else np.asarray(x._array(), order="C") for x in leaves]
        with self._writing:
            if self._written and (
                max(map(sys.getrefcount, map(_storage, self._written))) > _SOLE_HOLDER
                or not self._aligned
            ):
                self._take_new_storage()
            inputs += map(_storage, self._fields.values())
            for compute, argument in self._hosts:
                value = evaluate(argument, dict(zip(self._inputs, inputs, strict=False)))
                inputs.append(np.array(compute(value.item()), np.float64))
            try:
                outputs = self.plan.run(inputs, self._workspace)
            except CheckFailed as failure:
                failed = failure.with_traceback(None)
            else:
                failed = None
            del inputs  # whoever writes next must find the fields unshared
            if failed:
                raise self._settle(failed)
        for action in self._afterwards:
            action()
        if self._returns_one:
            return _wrap(self._result, outputs[0])
        arrays, captured = iter(outputs), iter(self._captured)

        def make(part: Outline) -> Any:
            kept = next(captured)
            return _wrap(part, next(arrays)) if kept is None else kept

        return join(self._result, leaves, make)

    def _take_new_storage(self) -> None:
        """The plan overwrites storage, so a field first leaves what it shares to the others."""
        for field in self._written:
            if (
                not self._aligned
                or max(map(sys.getrefcount, map(_storage, [field]))) > _SOLE_HOLDER
            ):
                fresh = aligned_empty(field.shape, field.dtype)
                fresh[...] = field._data
                field._data = fresh
        self._aligned = True

    def _settle(self, failed: CheckFailed) -> Error:
        """Makes the writes that came before the failed check, as the uncompiled function would."""
        pending = failed.check.params["pending"]
        split = len(failed.values) - len(pending)
        for target, value in zip(pending, failed.values[split:], strict=True):
            self._fields[target]._data = value
        return self._failures[failed.check.params["number"]](*failed.values[1:split])


def _wrap(part: Outline, array: Array) -> Any:
    if part[0] == ARRAY:
        return array
    result = Tensor(array, _COMPILED if part[4] == INTERIOR else None)
    result._tracked = part[4] != UNTRACKED
    return result
