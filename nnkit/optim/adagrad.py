"""Adagrad."""

from dataclasses import dataclass
from typing import Unpack

from nnkit.autograd.tensor import Tensor
from nnkit.optim.groups import RateLike
from nnkit.optim.optimizer import Optimizer, Options
from nnkit.optim.rule import Rule, State, bounded, require_range
from nnkit.visitors.members import Tree


@dataclass(frozen=True)
class AdagradRule(Rule):
    lr_decay: float
    weight_decay: float
    initial_accumulator_value: float
    eps: float

    is_pure = True

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require_range(name, value)

    def state(self) -> tuple[str, ...]:
        return ("sum",)

    def update(
        self, weight: Tensor, gradient: Tensor, state: State, lr: Tensor, step: Tensor
    ) -> tuple[Tensor, State]:
        if self.weight_decay:
            gradient = gradient + self.weight_decay * weight
        rate = lr / (1 + (step - 1) * self.lr_decay).to(lr.dtype)
        total = bounded(state["sum"] + gradient * gradient)
        spread = (total + self.initial_accumulator_value).sqrt()
        return weight - rate * gradient / (spread + self.eps), {"sum": total}


class Adagrad(Optimizer):
    """Divides gradients by the root of their summed squares. `options` are those of `Optimizer`."""

    def __init__(
        self,
        tree: Tree,
        lr: RateLike = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        **options: Unpack[Options],
    ) -> None:
        rule = AdagradRule(lr_decay, weight_decay, initial_accumulator_value, eps)
        super().__init__(tree, rule, lr, **options)
