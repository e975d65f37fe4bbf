"""Update rules, schedules, and the optimizer that applies them to a tree."""

from functools import partial
from typing import TYPE_CHECKING

from nnkit.errors import hints, spellings
from nnkit.optim import schedules
from nnkit.optim.adagrad import Adagrad
from nnkit.optim.adam import Adam, AdamW, RAdam
from nnkit.optim.lbfgs import LBFGS
from nnkit.optim.lookahead import Lookahead
from nnkit.optim.muon import Muon
from nnkit.optim.optimizer import Optimizer
from nnkit.optim.rmsprop import RMSprop
from nnkit.optim.rule import Rule
from nnkit.optim.sgd import SGD

__all__ = [
    "LBFGS",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Lookahead",
    "Muon",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "Rule",
    "schedules",
]


if not TYPE_CHECKING:
    __getattr__ = partial(hints.refuse_name, __name__, spellings.OPTIM)
