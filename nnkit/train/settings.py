"""What may change while a run goes on, so that a finished run is not taken for one with others."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import fields, is_dataclass
from numbers import Real
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import xxhash

from nnkit.core.modes import no_grad
from nnkit.fields.tensors import Parameter
from nnkit.ops.creation import arange, tensor, zeros_like
from nnkit.optim.binding import search
from nnkit.optim.groups import RateLike
from nnkit.optim.optimizer import Optimizer
from nnkit.optim.rule import RuleWithOptions
from nnkit.train.identity import Identity
from nnkit.train.savepoints import possibly_undefined
from nnkit.visitors.members import Tree
from nnkit.visitors.walk import walk

RATE, GOAL, METRICS = "the learning rate", "the goal", "the metrics"
BATCH_SIZE, DECAY = "the batch size", "the EMA's decay"
FIRST_RATE = "the first rate"  # that of a new optimizer, whether it was given or assigned
CONSTANT_RATE = "the constant rate"  # all that older folders can tell of the rate

_MOST_STEPS = 16_384  # at which a schedule is read

# What the latest `fit` left each optimizer with: an assigned rate, or None after a replay.
_left: WeakKeyDictionary[Optimizer, float | None] = WeakKeyDictionary()


def of_call(tree: dict[str, Tree], accumulate: int, metrics: Sequence[str], goal: str) -> Identity:
    batches, scale = tree["data"], tree["loss_scale"]
    return {
        GOAL: goal,
        METRICS: _digest(sorted(metrics)),
        BATCH_SIZE: f"{accumulate} of {batches.batch_size}, {batches.drop_last=}",
        "the frozen parameters": _digest([x.frozen for _, x in walk(tree["model"], of=Parameter)]),
        "the loss scale": str(scale and scale.interval),
    }


def assigned_rates(optimizers: Sequence[Optimizer]) -> list[float] | None:
    """Each optimizer's assigned rate, or NaN. After a step, that is state and no setting."""
    return None if any(x.steps for x in optimizers) else [float(x._clock.lr) for x in optimizers]


def of_schedules(
    optimizers: Sequence[Optimizer], assigned: list[float] | None, ema: Any, steps: int
) -> Identity:
    """All that may depend on the step, by its values in a run of that many."""
    given = [_course(x._clock._rate._given, steps) for x in optimizers]
    decay = ema and (ema._schedule or ema.decay)
    found = {RATE: _digest(given), DECAY: str(_course(decay, steps))}
    if not any(callable(x._clock._rate._given) for x in optimizers):
        text = "".join(f"{rate!a}," for rate in reversed(given))
        found[CONSTANT_RATE] = xxhash.xxh3_64_hexdigest(text.encode())
    if assigned is not None:
        first = [x if math.isnan(own) else own for x, own in zip(given, assigned, strict=True)]
        found[FIRST_RATE] = _digest(first)
    found["the optimizer's settings"] = _digest([_of_optimizer(x, steps) for x in optimizers])
    return found


def differences(ours: Identity, theirs: Identity) -> list[str]:
    """The settings that both know and that differ. The most telling form of the rate decides."""
    rates = [FIRST_RATE, RATE, CONSTANT_RATE]
    known = [name for name in rates if name in ours and name in theirs][:1]
    known += [name for name in ours if name in theirs and name not in rates]
    return [RATE if name in rates else name for name in known if ours[name] != theirs[name]]


def _of_optimizer(optimizer: Optimizer, steps: int) -> object:
    """What holds for each parameter, however the groups spell it."""
    described: dict[int, object] = {id(None): None}  # each recipe and schedule once
    rows = []
    for member in search(optimizer._tree, optimizer)[0]:
        rule, rate, scale = optimizer._grouping.settings(member)
        given = None if rate is None else rate._given
        if id(given) not in described:
            described[id(given)] = _course(given, steps)
        if id(rule) not in described:
            is_builtin = type(rule.rule).__module__.startswith("nnkit.")
            described[id(rule)] = _described(rule), None if is_builtin else _trial(rule)
        rows.append((described[id(rule)], described[id(given)], scale))
    return rows, optimizer.clip_norm


def _described(value: Any) -> object:
    if is_dataclass(value):
        return [(x.name, _described(getattr(value, x.name))) for x in fields(value)]
    if isinstance(value, tuple | list):
        return [*map(_described, value)]
    if isinstance(value, Real):
        return float(value)
    return value if isinstance(value, str | None) else None


@no_grad()
def _trial(rule: RuleWithOptions) -> object:
    """Where a few steps by a user's own rule lead. One that wants another shape is passed over."""
    with possibly_undefined():
        rule = deepcopy(rule)
        weight = arange(16, dtype="float64").reshape(4, 4).cos()
        state: Any = {name: zeros_like(weight) for name in rule.state()}
        for step in (1, 2, 3):
            gradient, numbers = (weight * 7).sin(), tensor([0.1, step], "float64")
            weight, state = rule.update(weight, gradient, state, *numbers)
        return _rounded(weight.numpy())
    return None


def _course(schedule: RateLike | None, steps: int) -> float | str | None:
    """A number, or a hash of a schedule's values. It need not have any beyond an early stop."""
    if not callable(schedule):
        return schedule
    values = []
    early = range(min(steps, _MOST_STEPS // 2))
    with possibly_undefined(LookupError, StopIteration, TypeError):  # as a built-in method raises
        for step in (*early, *range(len(early), steps, 2 * steps // _MOST_STEPS + 1)):
            values.append(float(schedule(step)))
    return values[0] if len(set(values)) == 1 else _rounded(values)


def _rounded(values: Any) -> str:
    """A hash of the values in float32, since the last bits of a cosine depend on the platform."""
    with np.errstate(over="ignore"):
        return xxhash.xxh3_64_hexdigest(np.array(values, np.float32).tobytes())


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(value).encode())


@contextmanager
def keeping_new_rates(optimizers: Sequence[Optimizer], are_new: bool) -> Iterator[None]:
    """A scope for a load, which would undo a rate that was chosen since the checkpoint."""
    before = [(x, x.steps, float(x._clock.lr)) for x in optimizers]
    yield
    for optimizer, steps, assigned in before:
        is_later = steps == optimizer.steps and _left.get(optimizer, 0) is not None
        if are_new or (is_later and not math.isnan(assigned)):
            optimizer._clock.lr.assign(assigned)


def note_end(optimizers: Sequence[Optimizer], is_replay: bool) -> None:
    """A program that is run again may load a later stage, and then sets a rate a second time."""
    for optimizer in optimizers:
        _left[optimizer] = None if is_replay else float(optimizer._clock.lr)


def has_new_rate(optimizer: Optimizer) -> bool:
    """Whether one was assigned since the latest `fit`."""
    left, assigned = _left.get(optimizer), float(optimizer._clock.lr)
    return left is not None and not math.isnan(assigned) and assigned != left
