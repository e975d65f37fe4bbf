"""`Run`: how far a training run has come."""

import math
from typing import Any

from nnkit.fields.state import State
from nnkit.train.folder import Record
from nnkit.train.scaling import LossScale
from nnkit.visitors.ema import EMA

_SAVED = ("step", "epoch", "best", "best_epoch")
_MEANS = ("recent", "epoch")


class Run:
    """What `fit` passes to its callback and returns.

    `step` and `epoch` count what is complete, and `loss` is that of the latest step. `metrics` is
    the epoch's record if that step ended one, and otherwise None. `history` has all records. `best`
    is the best value of the watched figure, reached at the end of epoch `best_epoch`.
    """

    def __init__(self, goal: str, ema: EMA[Any] | None, loss_scale: LossScale | None) -> None:
        self.step = self.epoch = self.best_epoch = 0
        self.loss = self.best = math.nan
        self.metrics: Record | None = None
        self.history: list[Record] = []
        self.ema, self.loss_scale = ema, loss_scale
        self._direction, _, self._figure = goal.partition(" ")
        self._is_stopping = False
        self._means = {name: [0.0, 0.0] for name in _MEANS}  # the sum of losses, and their count

    def stop(self) -> None:
        """Has `fit` save and return at the end of this step. The next `fit` goes on from there."""
        self._is_stopping = True

    def __repr__(self) -> str:
        return f"Run(step={self.step}, epoch={self.epoch}, best={self.best:.4g})"

    def _count(self, loss: float, count: float) -> None:
        self.step, self.loss, self.metrics = self.step + 1, loss, None
        if math.isfinite(loss):  # or one skipped step would hide all the others
            for mean in self._means.values():
                mean[0] += loss * count
                mean[1] += count

    def _take_mean(self, name: str) -> float:
        (losses, count), self._means[name] = self._means[name], [0.0, 0.0]
        return losses / count if count else math.nan

    def _improves(self, record: Record) -> bool:
        """Notes the record of an epoch as the best, if it is."""
        value = record[self._figure]
        is_no_better = value <= self.best if self._direction == "maximize" else value >= self.best
        if is_no_better or not math.isfinite(value):
            return False
        self.best, self.best_epoch = value, self.epoch
        return True

    # These are plain attributes between saves: editing a State at each step would have compiled
    # functions check all their guards.

    def _as_state(self) -> State:
        values = {name: getattr(self, name) for name in _SAVED}
        for name, (losses, samples) in self._means.items():
            values |= {f"{name}_losses": losses, f"{name}_samples": samples}
        return State(**values, records=len(self.history))

    def _restore(self, state: State) -> None:
        for name in _SAVED:
            setattr(self, name, getattr(state, name))
        for name in _MEANS:
            self._means[name] = [getattr(state, f"{name}_{x}") for x in ("losses", "samples")]
