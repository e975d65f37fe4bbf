"""Puts modules in place of others, in whatever holds them."""

from collections.abc import Mapping
from operator import is_, setitem
from typing import Any

from nnkit.fields.stateful import Stateful
from nnkit.visitors.traversal import Tree, children


def substitute(tree: Tree, replacements: Mapping[int, object]) -> Tree:
    """Puts modules in place of others, given by id, wherever they appear. Returns the new root.

    That includes inside a replacement, except for the module which it replaces and may wrap.
    """
    rebuilt: set[int] = set()

    def renew(value: Any, wrapped: frozenset[int]) -> Any:
        if id(value) in replacements and id(value) not in wrapped:
            return renew(replacements[id(value)], wrapped | {id(value)})
        if id(value) in rebuilt or not isinstance(value, Stateful | dict | list | tuple):
            return value
        if isinstance(value, tuple):
            items = [renew(item, wrapped) for item in value]
            same = all(map(is_, items, value))
            return value if same else getattr(value, "_make", type(value))(items)
        rebuilt.add(id(value))
        for key, old in list(children(value, "")):
            if (new := renew(old, wrapped)) is not old:
                put: Any = setattr if isinstance(value, Stateful) else setitem
                put(value, key, new)
        return value

    return renew(tree, frozenset())
