"""Training runs: batches, `fit`, loss scaling and data parallel."""

from nnkit.train.batches import Batches
from nnkit.train.evaluation import accuracy, evaluate
from nnkit.train.fit import fit
from nnkit.train.parallel import average_gradients, average_value, broadcast
from nnkit.train.run import Run
from nnkit.train.scaling import LossScale
from nnkit.train.sources import split
from nnkit.train.world import World, world

__all__ = [
    "Batches",
    "LossScale",
    "Run",
    "World",
    "accuracy",
    "average_gradients",
    "average_value",
    "broadcast",
    "evaluate",
    "fit",
    "split",
    "world",
]
