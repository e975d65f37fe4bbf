"""The one traversal: finds every field and module of a tree, with all of its names."""

from collections import deque
from collections.abc import Iterable, Mapping, Set
from types import NoneType, SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnkit.autograd.base import TensorBase
from nnkit.autograd.variable import Variable
from nnkit.checkpoint.manifest import ScalarValue
from nnkit.errors import StructureError
from nnkit.fields.stateful import Stateful

Tree: TypeAlias = Any  # a module, a field, or a list, tuple or dict of trees

_PLAIN = frozenset({NoneType, bool, int, float, str})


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


def members(tree: Tree) -> list[Member]:
    """Parents before their contents, in assignment order, and whatever is tied only once."""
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

    def enter(value: Any, name: str) -> None:
        if id(value) in ancestors:
            raise StructureError(f"{name!r} leads back to what holds it; a tree has no cycles")
        scalars: Mapping[str, object] = {}
        if isinstance(value, Stateful):
            meet(id(value), value, name)
            scalars = value._scalars()
        ancestors.add(id(value))
        for key, child in _children(value, name):
            if key in scalars:
                meet((id(value), key), ScalarSlot(value, key), join(name, key))
            elif isinstance(child, Variable):
                meet(id(child), child, join(name, key))
            elif type(child) not in _PLAIN:
                enter(child, join(name, key))
        ancestors.discard(id(value))

    if isinstance(tree, Variable):
        return [Member(tree, [""])]
    enter(tree, "")
    return list(found.values())


def join(prefix: str, key: object) -> str:
    return f"{prefix}.{key}" if prefix else str(key)


def _children(value: object, name: str) -> Iterable[tuple[Any, object]]:
    if isinstance(value, Stateful):
        return value._members()
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, TensorBase | np.ndarray) or hasattr(value, "__cuda_array_interface__"):
        raise StructureError(
            f"{name or 'the tree'!r} is a bare {type(value).__name__}, which would never be saved, "
            "moved or trained; wrap it in nn.Parameter.of or nn.Buffer.of"
        )
    if _hides_state(value, set()):
        raise StructureError(
            f"{name!r} is a {type(value).__name__} that holds fields or modules, which would never "
            "be saved, moved or trained; keep them in a list, a dict or a Module"
        )
    return ()


def _hides_state(value: object, seen: set[int]) -> bool:
    """Whether state lies inside a container that the walker does not enter."""
    if isinstance(value, Stateful | Variable):
        return True
    if id(value) in seen:
        return False
    seen.add(id(value))
    if isinstance(value, SimpleNamespace) or hasattr(type(value), "__dataclass_fields__"):
        value = getattr(value, "__dict__", {})
    if isinstance(value, Mapping):
        return any(_hides_state(child, seen) for child in value.values())
    if isinstance(value, Set | deque | list | tuple):
        return any(_hides_state(child, seen) for child in value)
    return False


def substitute(tree: Tree, replacements: Mapping[int, object]) -> Tree:
    """Puts modules in place of others, given by id, wherever they appear. Returns the new root."""
    if id(tree) in replacements:
        return replacements[id(tree)]
    if not isinstance(tree, Stateful | dict | list | tuple):
        return tree
    children = list(_children(tree, ""))
    renewed = [substitute(child, replacements) for _, child in children]
    changed = [
        (key, new) for (key, old), new in zip(children, renewed, strict=True) if new is not old
    ]
    if isinstance(tree, tuple):
        return getattr(tree, "_make", type(tree))(renewed) if changed else tree
    for key, new in changed:
        if isinstance(tree, Stateful):
            setattr(tree, key, new)
        else:
            tree[key] = new
    return tree
