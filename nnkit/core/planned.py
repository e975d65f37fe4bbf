"""A composite op as native plans: one forward, and one backward that starts from the arguments."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from nnkit.backends.large import layout_key, pure_plan
from nnkit.core.cache import computes, traced
from nnkit.core.composite import Composite, is_plain_pull
from nnkit.core.storage import TensorBase
from nnkit.core.tape import Record
from nnkit.core.tracing import Trace

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor
    from nnkit.backends.cpu.plan import Plan


class Planned:
    """For arguments of one layout."""

    __slots__ = ("_backward", "_composite", "_forward", "_reached")

    def __init__(self, composite: Composite, forward: Plan, reached: list[int]) -> None:
        self._composite, self._forward, self._reached = composite, forward, reached
        self._backward: dict[object, Plan | None] = {}

    def run(self, tensors: Sequence[TensorBase], arrays: list[Any]) -> Tensor:
        if not self._reached:
            return TensorBase.wrap(self._forward.run(arrays)[0])
        (data,) = self._forward.run(arrays.copy())
        return self._composite.as_one_step(data, self._pull, tensors, arrays, self._reached)

    def _pull(self, record: Record, gradient: Tensor, wanted: Sequence[int]) -> list[Tensor]:
        plan = self._plan_for(record, gradient, wanted) if is_plain_pull(gradient) else None
        if plan is None:
            return self._composite.pull(record, gradient, wanted)
        return [*map(TensorBase.wrap, plan.run([gradient._data, *record.operands]))]

    def _plan_for(self, record: Record, gradient: Tensor, wanted: Sequence[int]) -> Plan | None:
        key = *wanted, layout_key(gradient._data)
        if key not in self._backward:
            backward = partial(self._composite.gradients, wanted)
            graph, _ = traced(backward, [gradient, *record.all_operands()], checked=True)
            self._backward[key] = pure_plan(graph) if computes(graph) else None
        return self._backward[key]


def make_plans(composite: Composite, tensors: Sequence[TensorBase]) -> Planned | None:
    trace = Trace()
    call = composite.traced(trace, tensors)
    if call is None:
        return None
    graph = trace.graph([trace.read(call.result)])
    if not computes(graph):
        return None
    return Planned(composite, pure_plan(graph, trace.failures), call.reached())
