"""Takes state back to an earlier moment, so that a loss can be called and leave no trace."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from nnkit.autograd.tensor import Tensor
from nnkit.autograd.variable import Variable
from nnkit.fields.scalars import Scalar
from nnkit.fields.tensors import Field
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
