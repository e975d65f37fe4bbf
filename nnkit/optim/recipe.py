"""A rule, with what any optimizer can do before and after it."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from nnkit.autograd.tensor import Tensor
from nnkit.errors import ArgumentError
from nnkit.ops.logic import where
from nnkit.optim.rule import Rule, State, require_range

_SHARED = ("maximize", "clip_value", "l1", "clamp", "touched_rows_only")


@dataclass(frozen=True)
class Recipe:
    """All that decides one parameter's update, but for its rate. `lookahead` is `(k, alpha)`."""

    rule: Rule
    maximize: bool = False
    clip_value: float | None = None
    l1: float = 0.0
    clamp: tuple[float | None, float | None] | None = None
    touched_rows_only: bool = False
    lookahead: tuple[int, float] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.rule, Rule):
            raise ArgumentError(f"expected an instance of nn.optim.Rule, got {self.rule!r:.80}")
        require_range("l1", self.l1)
        if self.clip_value is not None:
            require_range("clip_value", self.clip_value)
        if self.clamp is not None:
            object.__setattr__(self, "clamp", _as_bounds(self.clamp))
        if self.touched_rows_only and not self.rule.is_rowwise:
            raise ArgumentError(
                f"{type(self.rule).__name__} works on whole matrices, so it cannot update touched "
                "rows only; give the table to another optimizer"
            )

    def setting_names(self) -> list[str]:
        return [*_settings_of(self.rule), *_SHARED]

    def overridden(self, overrides: Mapping[str, Any]) -> "Recipe":
        rule: Any = self.rule
        own = {key: overrides[key] for key in _settings_of(rule) if key in overrides}
        shared = {key: overrides[key] for key in _SHARED if key in overrides and key not in own}
        rule = dataclasses.replace(rule, **own) if own else rule
        return dataclasses.replace(self, rule=rule, **shared)

    def state(self) -> tuple[str, ...]:
        return (*self.rule.state(), *(["lookahead"] if self.lookahead else []))

    def update(
        self, weight: Tensor, gradient: Tensor, state: State, lr: Tensor, step: Tensor
    ) -> tuple[Tensor, State]:
        if self.maximize:
            gradient = -gradient
        if self.clip_value is not None:
            gradient = gradient.clip(-self.clip_value, self.clip_value)
        if self.l1:
            gradient = gradient + self.l1 * weight.sign()
        own = {key: state[key] for key in self.rule.state()}
        moved, new_state = self.rule.update(weight, gradient, own, lr, step)
        moved = self._clamped(moved)
        if self.lookahead is None:
            return moved, new_state
        # The way that was gone is kept, not the slow weight, which would undo a later load.
        (k, alpha), ahead = self.lookahead, state["lookahead"] + (moved - weight)
        is_due = step % k == 0
        moved = self._clamped(where(is_due, moved - (1 - alpha) * ahead, moved))
        return moved, {**new_state, "lookahead": where(is_due, 0, ahead)}

    def _clamped(self, weight: Tensor) -> Tensor:
        return weight if self.clamp is None else weight.clip(*self.clamp)


def _settings_of(rule: Any) -> list[str]:
    return [x.name for x in dataclasses.fields(rule)] if dataclasses.is_dataclass(rule) else []


def _as_bounds(clamp: Any) -> tuple[float | None, float | None] | None:
    is_pair = isinstance(clamp, tuple | list) and len(clamp) == 2
    if is_pair and all(bound is None or isinstance(bound, Real) for bound in clamp):
        low, high = (bound if bound is None else float(bound) for bound in clamp)
        if (-math.inf if low is None else low) <= (math.inf if high is None else high):
            return None if low is high is None else (low, high)
    raise ArgumentError(f"expected clamp to be (low, high), where one may be None; got {clamp!r}")
