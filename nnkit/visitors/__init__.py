"""The walker, `Visitor`, and one short file for each thing that is done to a whole tree."""

from nnkit.visitors.average import average
from nnkit.visitors.build import build, reset
from nnkit.visitors.convert import convert
from nnkit.visitors.copy import copy
from nnkit.visitors.count import num_parameters
from nnkit.visitors.diff import Difference, diff
from nnkit.visitors.freeze import freeze, unfreeze
from nnkit.visitors.gradients import named_gradients
from nnkit.visitors.loading.load import load, load_state_dict
from nnkit.visitors.names import names, select
from nnkit.visitors.parametrize import parametrize, unparametrize
from nnkit.visitors.quantize import dequantize, quantize
from nnkit.visitors.replace import replace
from nnkit.visitors.save import save, state_dict
from nnkit.visitors.summary import summary
from nnkit.visitors.training import eval_mode, train, train_mode
from nnkit.visitors.transfer import copy_into, swap
from nnkit.visitors.watch import watch

__all__ = [
    "Difference",
    "average",
    "build",
    "convert",
    "copy",
    "copy_into",
    "dequantize",
    "diff",
    "eval_mode",
    "freeze",
    "load",
    "load_state_dict",
    "named_gradients",
    "names",
    "num_parameters",
    "parametrize",
    "quantize",
    "replace",
    "reset",
    "save",
    "select",
    "state_dict",
    "summary",
    "swap",
    "train",
    "train_mode",
    "unfreeze",
    "unparametrize",
    "watch",
]
