"""Adam, with its weight decay added to the gradient or decoupled from it."""

import math
from dataclasses import dataclass
from typing import Unpack

import numpy as np

from nnkit.autograd.tensor import Tensor
from nnkit.optim.groups import RateLike
from nnkit.optim.optimizer import Optimizer, Options
from nnkit.optim.rule import Rule, State, flushed, require_range
from nnkit.visitors.members import Tree


@dataclass(frozen=True)
class AdamRule(Rule):
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    decoupled_weight_decay: bool

    is_pure = True

    def __post_init__(self) -> None:
        first, second = (require_range("each of betas", beta, below=1) for beta in self.betas)
        object.__setattr__(self, "betas", (first, second))  # a list could change unseen
        require_range("eps", self.eps)
        require_range("weight_decay", self.weight_decay)

    def state(self) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def update(
        self, weight: Tensor, gradient: Tensor, state: State, lr: Tensor, step: Tensor
    ) -> tuple[Tensor, State]:
        beta1, beta2 = self.betas
        rate = lr / _filled(beta1, step).to(lr.dtype)
        debias = (1 / _filled(beta2, step).sqrt()).to(lr.dtype)
        if self.weight_decay and self.decoupled_weight_decay:
            weight = weight * (1 - lr * self.weight_decay)
        elif self.weight_decay:
            gradient = gradient + self.weight_decay * weight
        mean = flushed(beta1 * state["exp_avg"] + (1 - beta1) * gradient)
        square = beta2 * state["exp_avg_sq"] + (1 - beta2) * gradient * gradient
        limits = np.finfo(square.dtype)  # infinity would never decay, and subnormals are slow
        square = square.clip(2 * float(limits.smallest_normal), float(limits.max))
        weight = weight - rate * mean / (square.sqrt() * debias + self.eps)
        return weight, {"exp_avg": mean, "exp_avg_sq": square}


def _filled(beta: float, step: Tensor) -> Tensor:
    """`1 - beta ** step`: how much of an average that began at zero is data."""
    return 1 - (step * (math.log(beta) if beta else -math.inf)).exp()


class Adam(Optimizer):
    """Adam, whose weight decay joins the gradient. `options` are those of `Optimizer`."""

    def __init__(
        self,
        tree: Tree,
        lr: RateLike = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(tree, AdamRule(betas, eps, weight_decay, False), lr, **options)


class AdamW(Optimizer):
    """Adam with decoupled weight decay. `options` are those of `Optimizer`."""

    def __init__(
        self,
        tree: Tree,
        lr: RateLike = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(tree, AdamRule(betas, eps, weight_decay, True), lr, **options)
