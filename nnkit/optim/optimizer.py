"""The driver that knows names, ties, freezing and failure, so that rules need not."""

import math
import operator
import threading
from collections.abc import Iterable, Mapping
from functools import partial, reduce
from typing import Any, Literal, TypedDict

from numpy.typing import NDArray

from nnkit.autograd.conversion import move
from nnkit.autograd.dispatch import after_call, check
from nnkit.autograd.fusing import fused
from nnkit.autograd.gradients import Gradients
from nnkit.autograd.modes import no_grad, untraced
from nnkit.autograd.ops.arithmetic import minimum
from nnkit.autograd.ops.logic import isfinite, isnan, where
from nnkit.autograd.tensor import Tensor
from nnkit.errors import ArgumentError, DTypeError, GradientError, NonFiniteError, StructureError
from nnkit.fields.stateful import Stateful
from nnkit.fields.tensors import Buffer, Parameter
from nnkit.graph.dtypes import FLOAT64, INT64
from nnkit.optim.groups import Grouping, Groups, Rate, RateLike, Settings
from nnkit.optim.rule import Rule, require_range
from nnkit.optim.slots import Slot, Slots
from nnkit.optim.update import Job, Update
from nnkit.visitors.members import Member, Tree, members
from nnkit.visitors.names import abridged


class Options(TypedDict, total=False):
    groups: Groups | None
    clip_norm: float | None
    on_nonfinite: Literal["raise", "skip"]


class _Outcome:
    """What the last step saw. It is no attribute, since a compiled step updates it too."""

    __slots__ = ("unused",)

    def __init__(self) -> None:
        self.unused: list[str] = []


class _Searching(threading.local):
    optimizers: tuple[int, ...] = ()  # the ids of those that are listing their parameters


_searching = _Searching()


class Optimizer(Stateful):
    """Trains the parameters of `tree` by `rule`, following moves, casts, loads and freezing.

    `lr` is a number or a function of the step. `groups` maps patterns to settings of the rule, or
    to `lr` and `lr_scale`. `clip_norm` bounds the norm of all gradients together. A gradient that
    is not finite raises, or with `on_nonfinite="skip"` is counted and changes no weight.
    The optimizer is a tree itself: it is saved, loaded and reset as a model is.
    """

    def __init__(
        self,
        tree: Tree,
        rule: Rule,
        lr: RateLike,
        groups: Groups | None = None,
        clip_norm: float | None = None,
        on_nonfinite: Literal["raise", "skip"] = "raise",
    ) -> None:
        self._tree = tree
        parameters = self._parameters()
        if not parameters:
            raise ArgumentError("expected a model to optimize, got a tree with no parameters")
        self._grouping = Grouping(rule, groups or {}, parameters)
        self._rate = Rate(lr)
        self.clip_norm, self.on_nonfinite = clip_norm, on_nonfinite
        self._steps, self._skipped = Buffer.of(0, INT64), Buffer.of(0, INT64)
        self._assigned_lr = Buffer.of(math.nan, FLOAT64, full_precision=True)
        self._slots = Slots()
        self._outcome = _Outcome()

    @property
    def lr(self) -> float:
        """The rate of the next step. A number assigned to it is state, and is saved."""
        assigned = float(self._assigned_lr)
        return self._rate.at(self.steps) if math.isnan(assigned) else assigned

    @lr.setter
    def lr(self, rate: RateLike) -> None:
        if callable(rate):
            self._rate = Rate(rate)
        self._assigned_lr.assign(math.nan if callable(rate) else require_range("lr", rate))

    @property
    def steps(self) -> int:
        """How many steps were taken, skipped ones included."""
        return int(self._steps)

    @property
    def skipped(self) -> int:
        return int(self._skipped)

    @property
    def unused(self) -> list[str]:
        """The trainable parameters that had no gradient in the last step."""
        return list(self._outcome.unused)

    @no_grad()
    def step(self, grads: Gradients) -> None:
        """Updates every trainable parameter that has a gradient, or raises and changes nothing."""
        if not isinstance(grads, Gradients):
            raise DTypeError(f"write step(loss.backward()); got {type(grads).__name__}")
        rate = where(isnan(self._assigned_lr), self._scheduled(self._rate), self._assigned_lr)
        jobs, unused, used = {}, [], Gradients()
        for name, parameter, slot, (rule, own_rate, lr_scale) in self._bind():
            if parameter.frozen:
                continue
            if parameter not in grads:
                unused.append(name)
                continue
            lr = rate if own_rate is None else self._scheduled(own_rate)
            used[parameter] = grads[parameter]
            jobs[name] = Job(grads[parameter], slot, rule, lr if lr_scale == 1 else lr * lr_scale)
        if not jobs:
            raise GradientError(
                "no parameter of this optimizer has a gradient: they are all frozen, or the loss "
                "came from another model"
            )

        accepted = self._screen(jobs)
        scale = (
            None if self.clip_norm is None else minimum(self.clip_norm / (used.norm() + 1e-6), 1)
        )
        update = Update(jobs, scale, accepted)
        changes = update.changes(self._tree)
        update.state.append((self._steps, self._steps + 1))
        if accepted is not None:
            update.state.append((self._skipped, self._skipped + ~accepted))
        for buffer, value in update.state:
            changes.set_tensor(buffer, value, "the optimizer's state")
        changes.commit()
        after_call(partial(setattr, self._outcome, "unused", unused))

    def _scheduled(self, rate: Rate) -> Tensor:
        return rate.tensor_at(self._steps).to(self._steps.device)

    def _screen(self, jobs: Mapping[str, Job]) -> Tensor | None:
        """Whether all gradients are finite, or None if that is checked and need not be asked."""
        finite = [move(_is_finite(job.gradient), self._steps.device) for job in jobs.values()]
        accepted: Tensor = reduce(operator.and_, finite)
        if self.on_nonfinite == "skip":
            return accepted
        check(accepted, partial(_nonfinite_error, list(jobs)), *finite)
        return None

    def _parameters(self) -> list[Member]:
        _searching.optimizers += (id(self),)
        try:
            return [member for member in members(self._tree) if isinstance(member.item, Parameter)]
        finally:
            _searching.optimizers = _searching.optimizers[:-1]

    def _bind(self) -> list[tuple[str, Parameter, Slot, Settings]]:
        """Brings the state up to date with the tree as it is now."""
        parameters = self._parameters()
        with untraced():
            slots = self._slots.match(parameters)
            bound = []
            for member, slot in zip(parameters, slots, strict=True):
                settings = self._grouping.settings(member.names)
                slot.follow(settings.rule.state())
                bound.append((member.name, member.item, slot, settings))
        return bound

    def _members(self) -> Iterable[tuple[str, object]]:
        if id(self) in _searching.optimizers:  # it lies inside the tree that it trains
            return ()
        self._bind()
        counters = {"steps": self._steps, "skipped": self._skipped, "lr": self._assigned_lr}
        return [*counters.items(), ("state", self._slots)]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "clip_norm" and value is not None:
            value = require_range(name, value)
        elif name == "on_nonfinite" and value not in ("raise", "skip"):
            raise ArgumentError(f'expected on_nonfinite to be "raise" or "skip", got {value!r}')
        elif "_grouping" in vars(self) and name in ("groups", *vars(self._grouping.default.rule)):
            raise StructureError(f"{name} is fixed; pass it when the optimizer is made")
        super().__setattr__(name, value)


@fused
def _is_finite(gradient: Tensor) -> Tensor:
    return isfinite(gradient).all()


def _nonfinite_error(names: list[str], *finite: NDArray[Any]) -> NonFiniteError:
    culprits = [name for name, flag in zip(names, finite, strict=True) if not flag]
    return NonFiniteError(
        f"the gradients of {abridged(culprits)} hold NaN or infinity, so no weight was changed; "
        'check the data and the learning rate, or pass on_nonfinite="skip"'
    )
