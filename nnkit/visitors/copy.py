"""Copies a tree."""

from typing import TypeVar

from nnkit.visitors.visitor import Visitor

T = TypeVar("T")


def copy(tree: T) -> T:
    """An independent tree with the same values and ties. Memory is shared until one is written."""
    return Visitor().map(tree)
