"""The one traversal: finds every field and module of a tree, with all of its names."""

from collections.abc import Callable, Iterable, Mapping
from operator import is_, setitem
from types import NoneType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnkit.autograd.base import TensorBase
from nnkit.autograd.variable import Variable
from nnkit.checkpoint.manifest import ScalarValue
from nnkit.errors import StructureError
from nnkit.fields.stateful import Stateful, holds_state

Tree: TypeAlias = Any  # a module, a field, or a list, tuple or dict of trees

_PLAIN = frozenset({NoneType, bool, int, float, str})
_BARE = TensorBase | np.ndarray


class ScalarSlot(NamedTuple):
    """Where a scalar field lives, since its plain value has no identity."""

    owner: Stateful
    key: str

    def get(self) -> ScalarValue:
        value: ScalarValue = vars(self.owner)[self.key]
        return value

    def admit(self, value: object, name: str) -> ScalarValue:
        admitted: ScalarValue = self.owner._scalars()[self.key].admit(value, name)
        return admitted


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


def members(tree: Tree, other: Callable[[str, object, bool], None] | None = None) -> list[Member]:
    """Parents before their contents, in assignment order, and whatever is tied only once.

    `other` is told the name and value of each thing that is no state, and whether a module has it.
    """
    if not isinstance(tree, Stateful | TensorBase | list | tuple | dict):
        raise StructureError(
            f"expected a module, a field or a container of them; got {type(tree).__name__}"
        )
    found: dict[object, Member] = {}
    taken: set[str] = set()
    ancestors: set[int] = set()

    def meet(identity: object, item: object, name: str) -> None:
        if name in taken:
            raise StructureError(f"two paths have the name {name!r}; rename one of their keys")
        taken.add(name)
        if identity in found:
            found[identity].names.append(name)
        else:
            found[identity] = Member(item, [name])

    def enter(value: Any, name: str, in_module: bool) -> None:
        if id(value) in ancestors:
            raise StructureError(f"{name!r} leads back to what holds it; a tree has no cycles")
        scalars: Mapping[str, object] = {}
        if isinstance(value, Stateful):
            meet(id(value), value, name)
            scalars, in_module = value._scalars(), True
        elif other is not None and not isinstance(value, list | tuple | dict):
            other(name, value, in_module)
        ancestors.add(id(value))
        for key, child in _children(value, name):
            if key in scalars:
                meet((id(value), key), ScalarSlot(value, key), join(name, key))
            elif isinstance(child, Variable):
                meet(id(child), child, join(name, key))
            elif other is not None or type(child) not in _PLAIN:
                enter(child, join(name, key), in_module)
        ancestors.discard(id(value))

    if isinstance(tree, Variable):
        return [Member(tree, [""])]
    enter(tree, "", False)
    return list(found.values())


def stored_members(tree: Tree) -> list[Member]:
    """`members`, for a file: a plain value beside the modules would seem saved, and not be."""

    def refuse_loose(name: str, value: object, in_module: bool) -> None:
        if not (in_module or value is None or callable(value) or isinstance(value, _BARE)):
            raise StructureError(
                f"{name!r} is a plain {type(value).__name__}, which is neither saved nor loaded; "
                "keep numbers and strings in an nn.State, and arrays in an nn.Buffer"
            )

    return members(tree, refuse_loose)


def join(prefix: str, key: object) -> str:
    return f"{prefix}.{key}" if prefix else str(key)


def _children(value: object, name: str) -> Iterable[tuple[Any, object]]:
    if isinstance(value, Stateful):
        return value._members()
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, _BARE) or hasattr(value, "__cuda_array_interface__"):
        raise StructureError(
            f"{name or 'the tree'!r} is a bare {type(value).__name__}, which would never be saved, "
            "moved or trained; wrap it in nn.Parameter.of or nn.Buffer.of"
        )
    if holds_state(value):
        raise StructureError(
            f"{name!r} is a {type(value).__name__} that holds fields or modules, which would never "
            "be saved, moved or trained; keep them in a list, a dict or a Module"
        )
    return ()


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
        for key, old in list(_children(value, "")):
            if (new := renew(old, wrapped)) is not old:
                put: Any = setattr if isinstance(value, Stateful) else setitem
                put(value, key, new)
        return value

    return renew(tree, frozenset())
