"""Adam and its kin: AdamW, AMSGrad and RAdam."""

import math
from dataclasses import dataclass
from typing import Unpack

from nnkit.autograd.tensor import Tensor
from nnkit.ops.arithmetic import maximum
from nnkit.ops.logic import where
from nnkit.optim.groups import RateLike
from nnkit.optim.optimizer import Optimizer, Options
from nnkit.optim.rule import Rule, State, bounded, flush_denormals, require_numbers, require_range
from nnkit.visitors.members import Tree


@dataclass(frozen=True)
class _MomentsRule(Rule):
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    decoupled_weight_decay: bool

    is_pure = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "betas", require_numbers("betas", self.betas, 2))
        for beta in self.betas:
            require_range("each of betas", beta, below=1)
        require_range("eps", self.eps)
        require_range("weight_decay", self.weight_decay)

    def state(self) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def _moments(
        self, weight: Tensor, gradient: Tensor, state: State, lr: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The decayed weight, and the new averages of the gradient and of its square."""
        beta1, beta2 = self.betas
        if self.weight_decay and self.decoupled_weight_decay:
            weight = weight * (1 - lr * self.weight_decay)
        elif self.weight_decay:
            gradient = gradient + self.weight_decay * weight
        mean = flush_denormals(beta1 * state["exp_avg"] + (1 - beta1) * gradient)
        square = bounded(beta2 * state["exp_avg_sq"] + (1 - beta2) * gradient * gradient)
        return weight, mean, square


@dataclass(frozen=True)
class AdamRule(_MomentsRule):
    amsgrad: bool = False

    def state(self) -> tuple[str, ...]:
        return (*super().state(), "max_exp_avg_sq") if self.amsgrad else super().state()

    def update(
        self, weight: Tensor, gradient: Tensor, state: State, lr: Tensor, step: Tensor
    ) -> tuple[Tensor, State]:
        rate = lr / _bias_correction(self.betas[0], step).to(lr.dtype)
        debias = (1 / _bias_correction(self.betas[1], step).sqrt()).to(lr.dtype)
        weight, mean, square = self._moments(weight, gradient, state, lr)
        new_state = {"exp_avg": mean, "exp_avg_sq": square}
        if self.amsgrad:
            square = new_state["max_exp_avg_sq"] = maximum(state["max_exp_avg_sq"], square)
        return weight - rate * mean / (square.sqrt() * debias + self.eps), new_state


@dataclass(frozen=True)
class RAdamRule(_MomentsRule):
    def update(
        self, weight: Tensor, gradient: Tensor, state: State, lr: Tensor, step: Tensor
    ) -> tuple[Tensor, State]:
        rate, correction = (
            lr / _bias_correction(self.betas[0], step).to(lr.dtype),
            _bias_correction(self.betas[1], step),
        )
        longest = 2 / (1 - self.betas[1]) - 1
        length = longest - 2 * step * (1 - correction) / correction  # rho, in the paper
        trust = (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)
        gain = (trust * correction).sqrt().to(lr.dtype)
        weight, mean, square = self._moments(weight, gradient, state, lr)
        direction = where(length > 5, gain * mean / (square.sqrt() + self.eps), mean)
        return weight - rate * direction, {"exp_avg": mean, "exp_avg_sq": square}


def _bias_correction(beta: float, step: Tensor) -> Tensor:
    """`1 - beta ** step`, by which an average that began at zero is too small."""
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
        amsgrad: bool = False,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        rule = AdamRule(betas, eps, weight_decay, decoupled_weight_decay, amsgrad)
        super().__init__(tree, rule, lr, **options)


class AdamW(Optimizer):
    """Adam with decoupled weight decay. `options` are those of `Optimizer`."""

    def __init__(
        self,
        tree: Tree,
        lr: RateLike = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(tree, AdamRule(betas, eps, weight_decay, True, amsgrad), lr, **options)


class RAdam(Optimizer):
    """Adam that adapts its steps only as far as it can trust its estimate of the variance.

    `options` are those of `Optimizer`.
    """

    def __init__(
        self,
        tree: Tree,
        lr: RateLike = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        rule = RAdamRule(betas, eps, weight_decay, decoupled_weight_decay)
        super().__init__(tree, rule, lr, **options)
