"""The walker, `Visitor`, and one short file for each thing that is done to a whole tree."""

from nnkit.visitors.build import build, reset
from nnkit.visitors.convert import convert
from nnkit.visitors.copy import copy
from nnkit.visitors.count import num_parameters
from nnkit.visitors.freeze import freeze, unfreeze
from nnkit.visitors.load import load, load_state_dict
from nnkit.visitors.names import names, select
from nnkit.visitors.save import save, state_dict
from nnkit.visitors.training import train

__all__ = [
    "build",
    "convert",
    "copy",
    "freeze",
    "load",
    "load_state_dict",
    "names",
    "num_parameters",
    "reset",
    "save",
    "select",
    "state_dict",
    "train",
    "unfreeze",
]
