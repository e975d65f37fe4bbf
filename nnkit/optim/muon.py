"""Muon: momentum, made nearly orthogonal."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias, Unpack

from nnkit.autograd.gradients import sum_of_squares
from nnkit.autograd.tensor import Tensor
from nnkit.errors import ShapeError
from nnkit.functional.arguments import require_choice
from nnkit.graph.primitives import Shape
from nnkit.optim.groups import RateLike
from nnkit.optim.optimizer import Optimizer, Options
from nnkit.optim.rule import (
    Rule,
    State,
    flush_denormals,
    require_count,
    require_numbers,
    require_range,
)
from nnkit.visitors.members import Tree

Adjustment: TypeAlias = Literal["original", "match_rms_adamw"] | None


@dataclass(frozen=True)
class MuonRule(Rule):
    weight_decay: float
    momentum: float
    nesterov: bool
    ns_coefficients: tuple[float, float, float]
    eps: float
    ns_steps: int
    adjust_lr_fn: Adjustment

    is_pure = True
    is_rowwise = False

    def __post_init__(self) -> None:
        coefficients = require_numbers("ns_coefficients", self.ns_coefficients, 3)
        object.__setattr__(self, "ns_coefficients", coefficients)
        require_range("weight_decay", self.weight_decay)
        require_range("momentum", self.momentum, below=1)
        require_range("eps", self.eps)
        require_range("ns_steps", require_count("ns_steps", self.ns_steps, least=0), below=100)
        require_choice("adjust_lr_fn", self.adjust_lr_fn, (None, "original", "match_rms_adamw"))

    def require_shape(self, name: str, shape: Shape) -> None:
        if len(shape) != 2:
            raise ShapeError(
                f"Muon trains matrices, but {name!r} has shape {shape}; give it "
                "{name: p for name, p in nn.walk(model) if p.ndim == 2}, and AdamW the rest"
            )

    def state(self) -> tuple[str, ...]:
        return ("momentum_buffer",)

    def update(
        self, weight: Tensor, gradient: Tensor, state: State, lr: Tensor, step: Tensor
    ) -> tuple[Tensor, State]:
        fresh = (1 - self.momentum) * gradient
        mean = flush_denormals(self.momentum * state["momentum_buffer"] + fresh)
        direction = self._orthogonal(self.momentum * mean + fresh if self.nesterov else mean)
        height, width = weight.shape
        if self.adjust_lr_fn == "match_rms_adamw":
            gain = 0.2 * math.sqrt(max(height, width))
        else:
            gain = math.sqrt(max(1, height / max(width, 1)))
        weight = weight * (1 - lr * self.weight_decay) - lr * gain * direction.to(weight.dtype)
        return weight, {"momentum_buffer": mean}

    def _orthogonal(self, matrix: Tensor) -> Tensor:
        """Newton-Schulz iterations, which bring the singular values near 1."""
        (a, b, c), is_tall = self.ns_coefficients, matrix.shape[0] > matrix.shape[1]
        x = _coarse(matrix)
        least = max(self.eps, 1e-37)  # zeros stay zeros, even with no eps
        x = _coarse(x / _coarse(sum_of_squares(x).sqrt().clip(least)))
        for _ in range(self.ns_steps):
            gram = _coarse(x.T @ x if is_tall else x @ x.T)  # the smaller of the two
            polynomial = _coarse(b * gram + c * (gram @ gram))
            x = _coarse(a * x + (x @ polynomial if is_tall else polynomial @ x))
        return x


def _coarse(x: Tensor) -> Tensor:
    """Rounded to bfloat16, in which PyTorch iterates, and held in float32, which is fast."""
    return x.to("bfloat16").to("float32")


class Muon(Optimizer):
    """For matrices alone: raises `ShapeError` if another trainable parameter is in the tree.

    `options` are those of `Optimizer`.
    """

    def __init__(
        self,
        tree: Tree,
        lr: RateLike = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: Adjustment = None,
        **options: Unpack[Options],
    ) -> None:
        rule = MuonRule(
            weight_decay, momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn
        )
        super().__init__(tree, rule, lr, **options)
