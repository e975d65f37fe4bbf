"""Knows which arrays own their memory, and which share it with another library.

`base` cannot tell: it is None for memory that was exported, and in CuPy for memory that was
imported or that `as_strided` gave.
"""

import ctypes
import weakref
from functools import partial
from typing import NamedTuple

from nnkit.graph.primitives import Array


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
