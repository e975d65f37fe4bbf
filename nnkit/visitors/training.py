"""Switches modules between training and evaluation."""

from typing import TypeVar

from nnkit.errors import DTypeError
from nnkit.fields.stateful import Stateful
from nnkit.visitors.walk import walk

T = TypeVar("T")


def train(tree: T, mode: bool = True) -> T:
    """Sets `training` on every module."""
    if not isinstance(mode, bool):
        raise DTypeError(
            f"train() only sets the mode and expects a bool, got {type(mode).__name__}"
        )
    for _, module in walk(tree, of=Stateful):
        if getattr(module, "training", mode) != mode:
            module.training = mode
    return tree
