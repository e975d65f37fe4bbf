"""RMSprop."""

from dataclasses import dataclass
from typing import Unpack

from nnkit.autograd.tensor import Tensor
from nnkit.optim.groups import RateLike
from nnkit.optim.optimizer import Optimizer, Options
from nnkit.optim.rule import Rule, State, bounded, flush_denormals, require_range
from nnkit.visitors.members import Tree


@dataclass(frozen=True)
class RMSpropRule(Rule):
    alpha: float
    eps: float
    weight_decay: float
    momentum: float
    centered: bool

    is_pure = True

    def __post_init__(self) -> None:
        require_range("alpha", self.alpha, below=1)
        for name in ("eps", "weight_decay", "momentum"):
            require_range(name, getattr(self, name))

    def state(self) -> tuple[str, ...]:
        wanted = {"square_avg": True, "grad_avg": self.centered, "momentum_buffer": self.momentum}
        return tuple(name for name in wanted if wanted[name])

    def update(
        self, weight: Tensor, gradient: Tensor, state: State, lr: Tensor, step: Tensor
    ) -> tuple[Tensor, State]:
        if self.weight_decay:
            gradient = gradient + self.weight_decay * weight
        spread = bounded(self.alpha * state["square_avg"] + (1 - self.alpha) * gradient * gradient)
        new_state = {"square_avg": spread}
        if self.centered:
            mean = flush_denormals(self.alpha * state["grad_avg"] + (1 - self.alpha) * gradient)
            new_state["grad_avg"] = mean
            spread = bounded(spread - mean * mean)  # a steady gradient can round it below zero
        direction = gradient / (spread.sqrt() + self.eps)
        if self.momentum:
            direction = flush_denormals(self.momentum * state["momentum_buffer"] + direction)
            new_state["momentum_buffer"] = direction
        return weight - lr * direction, new_state


class RMSprop(Optimizer):
    """Divides gradients by their recent root mean square. `options` are those of `Optimizer`."""

    def __init__(
        self,
        tree: Tree,
        lr: RateLike = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        **options: Unpack[Options],
    ) -> None:
        rule = RMSpropRule(alpha, eps, weight_decay, momentum, centered)
        super().__init__(tree, rule, lr, **options)
