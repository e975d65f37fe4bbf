"""What may change while a run goes on, so that a finished run is not taken for one with others."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

from nnkit.fields.tensors import Parameter
from nnkit.optim.optimizer import Optimizer
from nnkit.train.batches import Batches
from nnkit.train.evaluation import Metrics
from nnkit.train.fingerprints import fingerprint
from nnkit.train.identity import Identity
from nnkit.train.steps import Loss
from nnkit.visitors.ema import EMA
from nnkit.visitors.members import Tree
from nnkit.visitors.walk import walk

RATE = "the learning rate"
_MODEL, _LOSS, _METRICS, _GOAL = "the model's code", "the loss", "the metrics", "the goal"
OF_THE_BEST = {_MODEL, _LOSS, _METRICS, _GOAL}  # these decide which epoch is the best

_replaying: WeakSet[Optimizer] = WeakSet()


def of_model(model: Tree, loss: Loss, metrics: Metrics | None, goal: str) -> Identity:
    return {
        _MODEL: fingerprint(model),
        _LOSS: fingerprint(partial(loss, model), given=model),
        _METRICS: fingerprint(dict(metrics or {}), given=model),
        _GOAL: goal,
        "the frozen parameters": fingerprint([x.frozen for _, x in walk(model, of=Parameter)]),
    }


def of_optimizers(optimizers: Sequence[Optimizer]) -> Identity:
    others = [(x._grouping.default.recipe, x._grouping._groups, x.clip_norm) for x in optimizers]
    return {
        RATE: fingerprint(*(x._clock._rate._given for x in optimizers)),
        "the optimizer's settings": fingerprint(others),
    }


def of_steps(batches: Batches, accumulate: int, ema: EMA[Any] | None) -> Identity:
    return {
        "the batch size": f"{accumulate} of {batches.batch_size}, {batches.drop_last=}",
        "the EMA's decay": str(ema and ema.decay),
    }


@contextmanager
def keeping_new_rates(optimizers: Sequence[Optimizer], are_new: bool) -> Iterator[None]:
    """Around a load, which would undo a rate that was chosen since the checkpoint was written."""
    before = [(x, x.steps, float(x._clock.lr)) for x in optimizers]
    yield
    for optimizer, steps, assigned in before:
        is_later = steps == optimizer.steps and optimizer not in _replaying
        if are_new or (is_later and not math.isnan(assigned)):
            optimizer._clock.lr.assign(assigned)


def note_replay(optimizers: Sequence[Optimizer], is_past: bool) -> None:
    """A program that is run again may load a later stage, and then sets a rate a second time."""
    for optimizer in optimizers:
        (_replaying.add if is_past else _replaying.discard)(optimizer)
