"""A composite op as native plans: one forward, and one backward that starts from the arguments."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from nnkit.backends.large import layout_key, pure_plan
from nnkit.core.cache import computes, traced
from nnkit.core.composite import Composite, is_first_order
from nnkit.core.storage import TensorBase
from nnkit.core.tape import TapeNode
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
        return self._composite.as_one_step(data, self._vjp, tensors, arrays, self._reached)

    def _vjp(self, node: TapeNode, gradient: Tensor, wanted: Sequence[int]) -> list[Tensor]:
        plan = self._plan_for(node, gradient, wanted) if is_first_order(gradient) else None
        if plan is None:
            return self._composite.vjp(node, gradient, wanted)
        return [*map(TensorBase.wrap, plan.run([gradient._data, *node.operands]))]

    def _plan_for(self, node: TapeNode, gradient: Tensor, wanted: Sequence[int]) -> Plan | None:
        key = *wanted, layout_key(gradient._data)
        if key not in self._backward:
            backward = partial(self._composite.gradients, wanted)
            graph, _ = traced(backward, [gradient, *node.all_operands()], checked=True)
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
