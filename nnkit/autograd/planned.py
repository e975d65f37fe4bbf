"""A composite op as native plans: one forward, and one backward that starts from the arguments."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from nnkit.autograd.base import TensorBase
from nnkit.autograd.composite import Composite, is_plain_pull
from nnkit.autograd.modes import modes
from nnkit.autograd.native import computes, traced
from nnkit.autograd.records import FunctionRecord, Record, edges_of
from nnkit.backends.cpu.large import layout_key, pure_plan
from nnkit.graph.dtypes import is_floating

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor
    from nnkit.backends.cpu.plan import Plan


class Planned:
    """For arguments of one layout."""

    __slots__ = ("_backward", "_composite", "_forward", "_records")

    def __init__(self, composite: Composite, forward: Plan, records: bool) -> None:
        self._composite, self._forward, self._records = composite, forward, records
        self._backward: dict[object, Plan | None] = {}

    def run(self, tensors: Sequence[TensorBase], arrays: list[Any]) -> Tensor:
        if not self._records:
            return TensorBase.wrap(self._forward.run(arrays)[0])
        (data,), composite = self._forward.run(arrays.copy()), self._composite
        edges = edges_of(tensors)
        record = FunctionRecord(composite.name, composite.redo, self._pull, edges, arrays, None)
        return TensorBase.wrap(data, record)

    def _pull(self, record: Record, gradient: Tensor, wanted: Sequence[int]) -> list[Tensor]:
        plan = self._plan_for(record, gradient, wanted) if is_plain_pull(gradient) else None
        if plan is None:
            return self._composite.pull(record, gradient, wanted)
        return [*map(TensorBase.wrap, plan.run([gradient._data, *record.operands]))]

    def _plan_for(self, record: Record, gradient: Tensor, wanted: Sequence[int]) -> Plan | None:
        key = *wanted, layout_key(gradient._data)
        if key not in self._backward:
            composite = self._composite
            arguments = [gradient, *composite.operands(record)]
            graph, _ = traced(partial(composite.gradients, wanted), arguments, checked=True)
            self._backward[key] = pure_plan(graph) if computes(graph) else None
        return self._backward[key]


def make_plans(composite: Composite, arguments: Sequence[Any]) -> Planned | None:
    graph, failures = traced(composite.forward, arguments)
    if not computes(graph):
        return None
    tracked = modes.recording and any(getattr(x, "_tracked", False) for x in arguments)
    records = tracked and is_floating(graph.outputs[0].dtype)
    return Planned(composite, pure_plan(graph, failures), records)
