"""Stochastic gradient descent."""

from dataclasses import dataclass
from typing import Unpack

from nnkit.autograd.tensor import Tensor
from nnkit.errors import ArgumentError
from nnkit.ops.logic import where
from nnkit.optim.groups import RateLike
from nnkit.optim.optimizer import Optimizer, Options
from nnkit.optim.rule import Rule, State, flush_denormals, require_range
from nnkit.visitors.members import Tree


@dataclass(frozen=True)
class SGDRule(Rule):
    momentum: float
    dampening: float
    weight_decay: float
    nesterov: bool

    is_pure = True

    def __post_init__(self) -> None:
        for name in ("momentum", "dampening", "weight_decay"):
            require_range(name, getattr(self, name))
        if self.nesterov and (self.dampening or not self.momentum):
            raise ArgumentError("nesterov needs a momentum above 0, and no dampening")

    def state(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.momentum else ()

    def update(
        self, weight: Tensor, gradient: Tensor, state: State, lr: Tensor, step: Tensor
    ) -> tuple[Tensor, State]:
        if self.weight_decay:
            gradient = gradient + self.weight_decay * weight
        if not self.momentum:
            return weight - lr * gradient, {}
        push = (
            where(step == 1, gradient, (1 - self.dampening) * gradient)
            if self.dampening
            else gradient
        )
        velocity = flush_denormals(self.momentum * state["momentum_buffer"] + push)
        direction = gradient + self.momentum * velocity if self.nesterov else velocity
        return weight - lr * direction, {"momentum_buffer": velocity}


class SGD(Optimizer):
    """Gradient descent, with optional momentum. `options` are those of `Optimizer`."""

    def __init__(
        self,
        tree: Tree,
        lr: RateLike = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(tree, SGDRule(momentum, dampening, weight_decay, nesterov), lr, **options)
