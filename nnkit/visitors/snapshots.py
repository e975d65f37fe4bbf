"""Reads many fields at one moment, so that a thread which trains them cannot get in between.

Storage that is held here is never overwritten: a step leaves it, and takes new storage.
"""

from collections.abc import Iterable
from contextlib import suppress
from operator import attrgetter
from typing import Any

from nnkit.autograd.variable import Variable, standalone
from nnkit.core.modes import modes
from nnkit.core.storage import Storage
from nnkit.errors import StructureError
from nnkit.fields.stateful import Stateful
from nnkit.interrupts import atomic
from nnkit.visitors.closures import refuse_closures
from nnkit.visitors.members import Member, Tree, paths


def storages(fields: Iterable[Variable]) -> list[Storage]:
    """Every change of many fields is a critical section or one C call. This is both."""
    with atomic():
        return list(map(attrgetter("_data"), fields))


def frozen(members: Iterable[Member]) -> list[Any]:
    """The members' values, with a twin in place of each field."""
    with atomic():
        values = [member.value for member in members]
        if modes.trace is not None:  # it knows fields by their identity
            return values
        held = iter(storages([x for x in values if isinstance(x, Variable)]))
    return [x._twin(next(held)) if isinstance(x, Variable) else x for x in values]


class Snapshot:
    """The tensors of some trees. Copied or pickled after them, it gives the copies these values.

    Unless it is `complete`, a pickle gets only those that have been replaced meanwhile.
    """

    def __init__(self, *trees: Tree, complete: bool = False) -> None:
        self._trees, self._complete = [], complete
        self._fields: list[Variable] = []
        for tree in trees:
            with suppress(StructureError):  # Python copies what no visitor takes, too
                self._fields += [x for x in paths(tree)[1] if isinstance(x, Variable)]
                self._trees.append(tree)
        self._values = storages(self._fields)

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        for tree in self._trees:
            refuse_closures(tree)
        _restore([(memo[id(field)], x) for field, x in self._pairs() if id(field) in memo])

    def __reduce__(self) -> tuple[object, ...]:
        stale = [(field, x) for field, x in self._pairs() if self._complete or field._data is not x]
        return _restore, (stale,)

    def _pairs(self) -> Iterable[tuple[Variable, Storage]]:
        return zip(self._fields, self._values, strict=True)


def _restore(pairs: Iterable[tuple[Variable, Storage]]) -> None:  # pickles name it
    for field, value in pairs:
        field._data = standalone(value)


class Snapshotted(Stateful):
    """`pickle` and `deepcopy` take its fields one by one, so its state ends with a `Snapshot`."""

    _snapshot = property(fset=lambda self, done: None)

    def _take_snapshot(self) -> Snapshot:
        return Snapshot(self)

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        attributes, slots = super().__getstate__()
        return attributes, {**slots, "_snapshot": self._take_snapshot()}
