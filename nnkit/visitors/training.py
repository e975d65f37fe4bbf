"""Switches modules between training and evaluation."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

from nnkit.errors import DTypeError
from nnkit.fields.stateful import Stateful
from nnkit.interrupts import atomic
from nnkit.visitors.walk import walk

T = TypeVar("T")


def train(tree: T, mode: bool = True) -> T:
    """Sets `training` on every module."""
    if not isinstance(mode, bool):
        raise DTypeError(
            f"train() only sets the mode and expects a bool, got {type(mode).__name__}"
        )
    _set_modes((module, mode) for _, module in walk(tree, of=Stateful))
    return tree


def _set_modes(modes: Iterable[tuple[Any, bool]]) -> None:
    if due := [(x, mode) for x, mode in modes if getattr(x, "training", mode) != mode]:
        with atomic():
            for module, mode in due:
                module.training = mode


@contextmanager
def train_mode(tree: T, mode: bool = True) -> Iterator[T]:
    """A scope with `train(tree, mode)`, after which each module has its own mode again."""
    before = [(x, x.training) for _, x in walk(tree, of=Stateful) if hasattr(x, "training")]
    try:
        yield train(tree, mode)
    finally:
        _set_modes(before)


def eval_mode(tree: T) -> AbstractContextManager[T]:
    """`train_mode(tree, False)`."""
    return train_mode(tree, False)
