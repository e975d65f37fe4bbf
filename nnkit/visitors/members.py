"""The one traversal: every path to a field or a module, and each of those with all its names."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from inspect import unwrap
from itertools import repeat
from types import MethodType, ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnkit.autograd.sparse import SparseBatch
from nnkit.autograd.variable import Variable
from nnkit.checkpoint.manifest import ScalarValue
from nnkit.core.storage import TensorBase
from nnkit.errors import StructureError
from nnkit.fields.stateful import (
    PLAIN,
    STATE,
    Stateful,
    StatefulType,
    children,
    holds_state,
    reachable,
)

Tree: TypeAlias = Any  # a module, a field, or a list, tuple or dict of trees
Observer: TypeAlias = Callable[[str, object, bool], None]

BARE = TensorBase | np.ndarray | SparseBatch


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


def paths(
    tree: Tree, other: Observer | None = None, settings: bool = True
) -> tuple[list[str], list[Any]]:
    """Every name, parents first, and the Variable, ScalarSlot or Stateful that each leads to.

    `other` is told the name and value of each thing that is no state, and whether a module has it.
    Without `settings`, it is not told of a module's own numbers and strings.
    """
    if not isinstance(tree, Stateful | TensorBase | list | tuple | dict):
        raise StructureError(
            f"expected a module, a field or a container of them; got {type(tree).__name__}"
        )
    if isinstance(tree, Variable):
        return [""], [tree]
    search = _Search(other, settings)
    search.enter(tree, "", False)
    if len(set(search.names)) < len(search.names):
        _refuse_repeat(search.names)
    if search.wrapped:
        _refuse_hidden(search.wrapped, search.items)
    for name, holder in search.holders.items():
        _refuse_held(name, holder, search.items)
    return search.names, search.items


class _Search:
    def __init__(self, other: Observer | None, settings: bool) -> None:
        # Two flat lists, since an object for each path would keep the garbage collector busy.
        self.names: list[str] = []
        self.items: list[Any] = []
        self.slots: dict[tuple[int, str], ScalarSlot] = {}
        self.ancestors: set[int] = set()
        self.wrapped: dict[str, Stateful] = {}
        self.holders: dict[str, object] = {}  # objects of other classes that have attributes
        self.other = other
        self.skipped_in_containers = frozenset() if other else PLAIN
        self.skipped_in_modules = self.skipped_in_containers if settings else PLAIN

    def enter(self, value: Any, name: str, in_module: bool) -> None:
        names, items, identity = self.names, self.items, id(value)
        if identity in self.ancestors:
            raise StructureError(f"{name!r} leads back to what holds it; a tree has no cycles")
        scalars: Mapping[str, object]
        if isinstance(type(value), StatefulType):  # twice as fast as asking for Stateful
            names.append(name)
            items.append(value)
            pairs, scalars = value._members(), value._scalars()
            skipped, in_module = self.skipped_in_modules, True
        else:
            if not isinstance(value, list | tuple | dict):
                self.note_leaf(value, name, in_module)
                return
            pairs, scalars, skipped = children(value), {}, self.skipped_in_containers
        self.ancestors.add(identity)
        prefix = name and name + "."
        for key, child in pairs:
            if scalars and key in scalars:
                names.append(prefix + key)
                items.append(self.slots.setdefault((identity, key), ScalarSlot(value, key)))
            elif type(child) in skipped:
                continue
            elif isinstance(child, Variable):
                names.append(f"{prefix}{key}")
                items.append(child)
            else:
                self.enter(child, f"{prefix}{key}", in_module)
        self.ancestors.remove(identity)

    def note_leaf(self, value: object, name: str, in_module: bool) -> None:
        if self.other:
            self.other(name, value, in_module)
        if callable(value) and isinstance(inner := _unwrapped(value), Stateful):
            self.wrapped[name] = inner
        elif getattr(value, "__dict__", None) and not isinstance(value, type | ModuleType):
            self.holders[name] = value
        _refuse_unwalkable(value, name)


def _refuse_unwalkable(value: object, name: str) -> None:
    """Raises if something that is no container is, or hides, state that visitors would miss."""
    if (
        isinstance(value, BARE)
        or hasattr(value, "__dlpack__")
        or hasattr(value, "__cuda_array_interface__")
    ):
        raise StructureError(
            f"{name or 'the tree'!r} is a bare {type(value).__name__}, which would never be saved, "
            f"moved or trained; {_remedy_for_bare(value)}"
        )
    if hasattr(type(value), "_is_distribution"):
        raise StructureError(
            f"{name!r} is a distribution, whose tensors would never be saved, moved or trained; "
            "keep those in fields, and make the distribution in forward"
        )
    if hasattr(type(value), "named_parameters"):
        raise StructureError(
            f"{name!r} is PyTorch's {type(value).__name__}, which would never be saved, moved or "
            "trained; use nnkit's layer"
        )
    if holds_state(value):
        raise StructureError(
            f"{name!r} is a {type(value).__name__} that holds fields or modules, which would never "
            "be saved, moved or trained; keep them in a list, a dict or a Module"
        )


def _remedy_for_bare(value: object) -> str:
    computed = "compute it in forward and return it, since a field would cut its gradient"
    if isinstance(value, TensorBase) and value._source is not None:
        return computed
    # Under `no_grad`, nothing shows that a tensor was computed from the weights.
    return (
        "wrap it in nn.Parameter.of or nn.Buffer.of, or in place of a state_dict pass the model "
        f"itself; if it depends on the weights, {computed}"
    )


def _unwrapped(function: Any) -> object:
    function = unwrap(function, stop=lambda inner: isinstance(inner, Stateful))
    if isinstance(function, MethodType) and function.__name__ in ("forward", "__call__"):
        return function.__self__
    return _unwrapped(function.func) if isinstance(function, partial) else function


def _refuse_hidden(wrapped: Mapping[str, Stateful], items: list[Any]) -> None:
    found = set(map(id, items))
    for name, module in wrapped.items():
        if id(module) not in found:
            raise StructureError(
                f"{name!r} wraps a {type(module).__name__}, which would never be saved, moved or "
                "trained; keep the module itself in the attribute, and wrap it where it is called"
            )


def _refuse_held(name: str, holder: object, items: list[Any]) -> None:
    """Allows what refers back to the tree, as a trainer does, and what is frozen."""
    search = _Search(None, settings=False)
    found = reachable(vars(holder).values(), lambda x: (child for _, child in children(x)))
    search.enter([part for part in found if isinstance(part, STATE)], name, True)
    trains = any(isinstance(item, Variable) and item.requires_grad for item in search.items)
    if trains and set(map(id, items)).isdisjoint(map(id, search.items)):
        raise StructureError(
            f"{name!r} is a {type(holder).__name__} that holds parameters, which would never be "
            "saved, moved or trained; derive its class from nn.Module, or freeze() them to leave "
            "them out"
        )


def _refuse_repeat(names: list[str]) -> None:
    taken: set[str] = set()
    for name in names:
        if name in taken:
            raise StructureError(f"two paths have the name {name!r}; rename one of their keys")
        taken.add(name)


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
    """A model that is no `Module`, such as one of PyTorch's, is callable but no function."""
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
