"""The visitor that computes one step's new weights and state."""

from collections.abc import Mapping
from typing import NamedTuple

from nnkit.autograd.operands import widen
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
        self.jobs, self.scale, self.accepted = jobs, scale, accepted
        self.state: list[tuple[Buffer, Tensor]] = []

    def visit_tensor(self, name: str, tensor: Field) -> Tensor | None:
        if name not in self.jobs:
            return None
        gradient, slot, rule, lr = self.jobs[name]
        buffers = vars(slot)
        weight = widen(tensor)
        if is_half(tensor.dtype):  # a master counts only where it still rounds to the parameter
            weight = where(buffers["master"].to(tensor.dtype) == tensor, buffers["master"], weight)
        gradient = gradient.to(weight.dtype)
        if self.scale is not None:
            gradient = gradient * self.scale.to(weight.dtype, weight.device)

        step = slot.step + 1
        state = {key: buffers[key] for key in rule.state()}
        lr = lr.to(weight.dtype, weight.device)
        weight, new_state = rule.update(weight, gradient, state, lr, step.to(FLOAT64))

        masters = {"master": weight} if is_half(tensor.dtype) else {}
        for key, value in {"step": step, **new_state, **masters}.items():
            self.state.append((buffers[key], self._unless_skipped(value, buffers[key])))
        weight = self._unless_skipped(weight, tensor)
        if tensor.dtype == FLOAT16:  # its range is one that ordinary training can leave
            return narrow(weight, FLOAT16, f"the update of {name!r}")
        return weight.to(tensor.dtype)

    def _unless_skipped(self, new: Tensor, old: Tensor) -> Tensor:
        return new if self.accepted is None else where(self.accepted.to(old.device), new, old)
