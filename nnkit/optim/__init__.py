"""Update rules, and the optimizer that applies one to a tree."""

from nnkit.optim.adam import Adam, AdamW
from nnkit.optim.optimizer import Optimizer
from nnkit.optim.rule import Rule
from nnkit.optim.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "Rule"]
