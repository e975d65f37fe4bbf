"""Learning rates as functions of the number of steps taken so far, which starts at 0.

Any such function serves as `lr`. These can also be pickled; those that end keep their last rate.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Literal, TypeAlias

from nnkit.errors import ArgumentError
from nnkit.functional.arguments import require_choice
from nnkit.optim.groups import RateLike
from nnkit.optim.rule import require_count, require_range

__all__ = [
    "Schedule",
    "constant",
    "cosine",
    "exponential",
    "linear",
    "multi_step",
    "one_cycle",
    "sequence",
    "step",
    "warmup",
]

Schedule: TypeAlias = Callable[[int], float]
"""Gives the rate for a count of steps."""
_Curve: TypeAlias = Callable[[float], float]  # rises from 0 at 0 to 1 at 1
_Knot: TypeAlias = tuple[float, float]  # a step, and the rate there


def constant(rate: float) -> Schedule:
    """The same rate at every step."""
    return partial(_through, _straight, [(0, require_range("the rate", rate))])


def linear(start: float, steps: int, end: float = 0.0) -> Schedule:
    """A straight line from `start`, which reaches `end` after `steps` steps."""
    return _glide(_straight, start, steps, end)


def cosine(start: float, steps: int, end: float = 0.0) -> Schedule:
    """Half a cosine wave from `start`, which reaches `end` after `steps` steps."""
    return _glide(_wave, start, steps, end)


def exponential(start: float, gamma: float) -> Schedule:
    """`start`, multiplied by `gamma` after each step."""
    return step(start, 1, gamma)


def step(start: float, step_size: int, gamma: float = 0.1) -> Schedule:
    """`start`, multiplied by `gamma` after every `step_size` steps."""
    start, gamma = require_range("start", start), require_range("gamma", gamma)
    return partial(_decayed, start, require_count("step_size", step_size), gamma)


def multi_step(start: float, milestones: Iterable[int], gamma: float = 0.1) -> Schedule:
    """`start`, multiplied by `gamma` on reaching each of the steps in `milestones`."""
    start, gamma = require_range("start", start), require_range("gamma", gamma)
    turns = sorted(_as_steps(milestones))
    return sequence([start * gamma**passed for passed in range(len(turns) + 1)], turns)


def one_cycle(
    max_lr: float,
    total_steps: int,
    pct_start: float = 0.3,
    anneal_strategy: Literal["cos", "linear"] = "cos",
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
    three_phase: bool = False,
) -> Schedule:
    """Rises from `max_lr / div_factor` to `max_lr`, and ends `final_div_factor` below its start.

    The rise takes the fraction `pct_start` of the steps. With `three_phase`, a fall as long as the
    rise comes before the last descent. Momentum is not cycled.
    """
    require_choice("anneal_strategy", anneal_strategy, ("cos", "linear"))
    for name, factor in (("div_factor", div_factor), ("final_div_factor", final_div_factor)):
        if not require_range(name, factor):
            raise ArgumentError(f"expected {name} above 0, got 0")
    first = require_range("max_lr", max_lr) / div_factor
    last = require_count("total_steps", total_steps) - 1
    peak = require_range("pct_start", pct_start, below=0.5 if three_phase else 1) * total_steps - 1
    fall = [(2 * peak, first)] if three_phase else []
    knots = [(0, first), (peak, max_lr), *fall, (last, first / final_div_factor)]
    return partial(_through, _wave if anneal_strategy == "cos" else _straight, knots)


def warmup(steps: int, then: RateLike) -> Schedule:
    """Climbs in `steps` equal steps to the first rate of `then`, which starts after them."""
    then = _as_schedule(then)
    if not require_count("steps", steps, least=0):
        return then
    climb = partial(_through, _straight, [(-1, 0.0), (steps - 1, then(0))])
    return sequence([climb, then], [steps])


def sequence(schedules: Iterable[RateLike], milestones: Iterable[int]) -> Schedule:
    """Changes to the next schedule or number at each milestone. Each counts its steps from 0."""
    parts, starts = [_as_schedule(part) for part in schedules], [0, *_as_steps(milestones)]
    if len(starts) != len(parts) or starts != sorted(starts):
        raise ArgumentError(
            f"expected a rising milestone between each two of {len(parts)} schedules, "
            f"got {starts[1:]}"
        )
    return partial(_in_turn, parts, starts)


def _as_schedule(rate: RateLike) -> Schedule:
    return rate if callable(rate) else constant(rate)


def _as_steps(milestones: Iterable[int]) -> list[int]:
    if not isinstance(milestones, Iterable):
        raise ArgumentError(f"expected a list of milestones, got {milestones!r}")
    return [require_count("each milestone", milestone, least=0) for milestone in milestones]


def _glide(curve: _Curve, start: float, steps: int, end: float) -> Schedule:
    start, end = require_range("start", start), require_range("end", end)
    return partial(_through, curve, [(0, start), (require_count("steps", steps), end)])


def _straight(progress: float) -> float:
    return progress


def _wave(progress: float) -> float:
    return (1 - math.cos(math.pi * progress)) / 2


def _through(curve: _Curve, knots: Sequence[_Knot], now: int) -> float:
    for (begin, start), (finish, end) in pairwise(knots):
        if now < finish:
            share = curve((now - begin) / (finish - begin))
            return start * (1 - share) + end * share
    return knots[-1][1]


def _decayed(start: float, step_size: int, gamma: float, now: int) -> float:
    return start * gamma ** (now // step_size)


def _in_turn(parts: Sequence[Schedule], starts: Sequence[int], now: int) -> float:
    turn = bisect_right(starts, now) - 1
    return parts[turn](now - starts[turn])
