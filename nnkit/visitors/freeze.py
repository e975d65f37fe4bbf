"""Freezes parameters: they get no gradient, and optimizers leave them alone."""

from collections.abc import Sequence
from typing import TypeVar

from nnkit.fields.tensors import Parameter
from nnkit.visitors.members import Tree
from nnkit.visitors.names import select
from nnkit.visitors.walk import walk

T = TypeVar("T")


def freeze(tree: T, *patterns: str) -> T:
    """Freezes the parameters that match, or all of them."""
    _set_trainable(tree, patterns, False)
    return tree


def unfreeze(tree: T, *patterns: str) -> T:
    """Unfreezes the parameters that match, or all of them."""
    _set_trainable(tree, patterns, True)
    return tree


def _set_trainable(tree: Tree, patterns: Sequence[str], trainable: bool) -> None:
    chosen = set(select(tree, *patterns))
    for name, parameter in walk(tree, of=Parameter):
        if name in chosen or not patterns:
            parameter.requires_grad = trainable
