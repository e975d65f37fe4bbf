"""Calls a user's code on trial, so that it leaves no trace: neither in the state, nor an error."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from traceback import walk_tb
from typing import Any

from nnkit.autograd.tensor import Tensor
from nnkit.autograd.variable import Variable
from nnkit.errors import Error
from nnkit.fields.scalars import Scalar
from nnkit.fields.tensors import Field
from nnkit.interrupts import catching
from nnkit.visitors.members import ScalarSlot, Tree, members

Item = Variable | ScalarSlot


class Savepoint:
    """Nothing is copied: storage that is held here is not overwritten."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._values: list[tuple[Item, Any]] = [
            (x, x._data if isinstance(x, Variable) else x.get()) for x in items
        ]

    def restore(self) -> None:
        for item, value in self._values:
            if isinstance(item, Variable):
                if item._data is not value:
                    item._write(Tensor.wrap(value))
            elif not Scalar.same(item.get(), value):
                setattr(item.owner, item.key, value)


def items_of(tree: Tree) -> list[Item]:
    """Fields, random streams and scalars, with the lazy buffers that are still empty."""
    return [item for item, _ in members(tree) if isinstance(item, Item)]


@contextmanager
def restoring(tree: Tree) -> Iterator[None]:
    """A scope whose changes to the tree's state are undone."""
    savepoint = Savepoint(items := items_of(tree))
    origins = [(x, x.origin) for x in items if isinstance(x, Field)]
    try:
        yield
    finally:
        savepoint.restore()
        for field, origin in origins:
            field.origin = origin


@contextmanager
def possibly_undefined(*kinds: type[Exception]) -> Iterator[None]:
    """Passes over an error of the user's code, which is called where the run might never call it.

    An error that starts in nnkit is a bug, unless it is about the values or one of these `kinds`.
    """
    with catching(Exception) as errors:
        yield
    for error in errors:
        *_, (frame, _) = walk_tb(error.__traceback__)
        is_ours = frame.f_globals.get("__name__", "").startswith("nnkit.")
        if is_ours and not isinstance(error, (Error, ValueError, ArithmeticError, *kinds)):
            raise error
