"""Each field and module of a tree once, with all of its names."""

from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any, NamedTuple

from nnkit.errors import StructureError
from nnkit.fields.stateful import holds_state
from nnkit.visitors.traversal import BARE, Observer, ScalarSlot, Tree, paths

__all__ = [
    "Member",
    "ScalarSlot",
    "Tree",
    "grouped",
    "has_ties",
    "join",
    "members",
    "stored_members",
]


class Member(NamedTuple):
    """A field or a module. It has more than one name if it is tied."""

    item: Any  # a Variable, a ScalarSlot or a Stateful
    names: list[str]

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def value(self) -> Any:
        return self.item.get() if type(self.item) is ScalarSlot else self.item


def members(tree: Tree, other: Observer | None = None) -> list[Member]:
    """Parents before their contents, in assignment order, and whatever is tied only once.

    `other` is told the name and value of each thing that is no state, and whether a module has it.
    """
    return list(grouped(*paths(tree, other)))


def stored_members(tree: Tree) -> list[Member]:
    """`members`, for a file: a plain value beside the modules would seem saved, and not be."""

    def refuse_loose(name: str, value: object, in_module: bool) -> None:
        if not (in_module or value is None or _is_function(value) or isinstance(value, BARE)):
            raise StructureError(
                f"{name!r} is a plain {type(value).__name__}, which is neither saved nor loaded; "
                "keep numbers and strings in an nn.State, arrays in an nn.Buffer, and layers in "
                "an nn.Module"
            )

    return list(grouped(*paths(tree, refuse_loose, settings=False)))


def _is_function(value: object) -> bool:
    """Unlike a model that is no `Module`, such as one of PyTorch's, which is callable too."""
    own = {} if hasattr(value, "__wrapped__") else getattr(value, "__dict__", {})
    return callable(value) and not hasattr(value, "state_dict") and not holds_state(own)


def grouped(names: list[str], items: list[Any]) -> Iterator[Member]:
    """A member for each distinct item, with the names that lead to it."""
    rows: Iterable[tuple[Any, list[str]]]
    if has_ties(items):
        by_identity: dict[int, tuple[Any, list[str]]] = {id(item): (item, []) for item in items}
        for name, item in zip(names, items, strict=True):
            by_identity[id(item)][1].append(name)
        rows = by_identity.values()
    else:
        rows = zip(items, ([name] for name in names), strict=True)
    return map(tuple.__new__, repeat(Member), rows)  # `Member(...)` is a Python function


def has_ties(items: list[Any]) -> bool:
    return len(set(map(id, items))) < len(items)


def join(prefix: str, key: object) -> str:
    return f"{prefix}.{key}" if prefix else str(key)
