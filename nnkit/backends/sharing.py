"""Knows who shares an array's memory: other holders in this program, or another library.

`base` cannot tell the latter: it is None for memory that was exported, and in CuPy for memory that
was imported or that `as_strided` gave.
"""

import ctypes
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import repeat
from operator import attrgetter, gt
from types import SimpleNamespace
from typing import Any, NamedTuple

from nnkit.graph.primitives import Array

_storage = attrgetter("_data")


def _references(holders: Iterable[object], get: Callable[[Any], object]) -> Iterator[int]:
    return map(sys.getrefcount, map(get, holders))


# How many references an interpreter adds on the way depends on its version.
_ALONE = next(_references([SimpleNamespace(_data=object())], _storage))


def are_shared(
    holders: Iterable[object], others: int = 0, get: Callable[[Any], object] = _storage
) -> Iterator[bool]:
    """Whether each one's storage has references beside its own and `others`. Lazy, and all in C."""
    return map(gt, _references(holders, get), repeat(_ALONE + others))


def is_unique(holder: object, others: int = 0, get: Callable[[Any], object] = _storage) -> bool:
    return not next(are_shared([holder], others, get))


class _Alias(NamedTuple):
    watch: weakref.ref[Array]  # removes the entry when its array dies
    lender: Array | None  # None if the memory is shared with another library


aliases: dict[int, _Alias] = {}  # by the id of the array


def note_alias(array: Array, lender: Array | None = None) -> None:
    """`array` lies in the memory of `lender`, and now holds it as a view holds its base.

    With no lender, another library may write to that memory.
    """
    aliases[id(array)] = _Alias(weakref.ref(array, partial(aliases.pop, id(array))), lender)


def is_standalone(array: Array) -> bool:
    """Whether nothing reaches the array's memory except through the array."""
    owns = array.base is None or isinstance(array.base, ctypes.Array)
    return owns and id(array) not in aliases


def is_foreign(array: Array) -> bool:
    """Whether another library may write to the array's memory."""
    while array is not None:
        alias = aliases.get(id(array))
        if alias is not None and alias.lender is None:
            return True
        array = getattr(array, "base", None) if alias is None else alias.lender
    return False
