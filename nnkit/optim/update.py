"""The visitor that computes one step's new weights and state."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from nnkit.autograd.conversion import move, widen
from nnkit.autograd.native import run_natively
from nnkit.autograd.ops.logic import where
from nnkit.autograd.tensor import Tensor
from nnkit.autograd.variable import narrow
from nnkit.fields.tensors import Buffer, Field
from nnkit.graph.dtypes import FLOAT16, FLOAT64, is_half
from nnkit.optim.rule import Rule
from nnkit.optim.slots import Slot
from nnkit.visitors.visitor import Visitor


class Job(NamedTuple):
    """What one parameter's update needs."""

    gradient: Tensor
    slot: Slot
    rule: Rule
    lr: Tensor


class Update(Visitor):
    """Returns new weights, and gathers the new `state`.

    Gradients are multiplied by `scale`. Where `accepted` turns out false, all keeps its value.
    """

    def __init__(
        self, jobs: Mapping[str, Job], scale: Tensor | None, accepted: Tensor | None
    ) -> None:
        self.jobs, self.controls = jobs, (scale, accepted)
        self.state: list[tuple[Buffer, Tensor]] = []

    def visit_tensor(self, name: str, tensor: Field) -> Tensor | None:
        if name not in self.jobs:
            return None
        gradient, slot, rule, lr = self.jobs[name]
        buffers = [slot.step, *(getattr(slot, key) for key in rule.state())]
        buffers += [slot.master] if is_half(tensor.dtype) else []
        shared = [x if x is None else move(x, tensor.device) for x in (lr, *self.controls)]
        arguments: list[Any] = [tensor, gradient, *shared, *buffers]
        update = partial(_updated, rule)
        results = run_natively(update, rule, arguments) if rule.is_pure else None
        weight, *state = update(*arguments) if results is None else results
        self.state += zip(buffers, state, strict=True)
        if tensor.dtype == FLOAT16:  # its range is one that ordinary training can leave
            return narrow(weight, FLOAT16, f"the update of {name!r}")
        return weight


def _updated(
    rule: Rule,
    parameter: Tensor,
    gradient: Tensor,
    lr: Tensor,
    scale: Tensor | None,
    accepted: Tensor | None,
    *buffers: Tensor,
) -> list[Tensor]:
    """The new weight, then the new buffers: the count of steps, the rule's state, any master."""
    weight, masters = widen(parameter), buffers[1 + len(rule.state()) :]
    for master in masters:  # it counts only where it still rounds to the parameter
        weight = where(master.to(parameter.dtype) == parameter, master, weight)
    gradient, lr = gradient.to(weight.dtype), lr.to(weight.dtype)
    if scale is not None:
        gradient = gradient * scale.to(weight.dtype)

    step, state = buffers[0] + 1, dict(zip(rule.state(), buffers[1:], strict=False))
    weight, new_state = rule.update(weight, gradient, state, lr, step.to(FLOAT64))

    results = [weight, step, *(new_state[key] for key in state), *(weight for _ in masters)]
    if accepted is not None:
        pairs = zip(results, (parameter, *buffers), strict=True)
        results = [where(accepted, new, old) for new, old in pairs]
    if parameter.dtype != FLOAT16:  # which is narrowed with a check that names it
        results[0] = results[0].to(parameter.dtype)
    return results
