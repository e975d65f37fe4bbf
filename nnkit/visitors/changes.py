"""New values for a tree's members: each is checked as it is added, and all are made together."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import cached_property
from operator import is_, setitem
from typing import Any, Self, TypeGuard

import numpy as np

from nnkit.autograd.tensor import Tensor
from nnkit.autograd.variable import Variable
from nnkit.core import edits
from nnkit.core.modes import modes
from nnkit.core.promotion import TensorLike, is_tensor
from nnkit.core.storage import Storage
from nnkit.errors import DTypeError, ShapeError, StructureError
from nnkit.fields.quantized import in_scheme
from nnkit.fields.stateful import Stateful, children
from nnkit.fields.tensors import Field
from nnkit.graph.dtypes import is_floating
from nnkit.interrupts import atomic
from nnkit.visitors.closures import Hold, holds
from nnkit.visitors.members import ScalarSlot, Tree, members
from nnkit.visitors.snapshots import Snapshot


class Changes:
    """Unless it `keeps_schemes`, a field is quantized just if its new value is."""

    def __init__(self, tree: Tree, keeps_schemes: bool = True) -> None:
        self._tree, self._keeps_schemes = tree, keeps_schemes
        self._fields: list[Variable] = []
        self._values: list[Storage] = []  # not tensors, which the garbage collector would scan
        self._flags: list[tuple[object, str, bool]] = []
        self._scalars: list[tuple[ScalarSlot, object]] = []
        self._modules: list[tuple[Stateful, Stateful]] = []

    @cached_property
    def _names(self) -> dict[int, list[str]]:
        """The names of each module, by identity."""
        return {
            id(item): names for item, names in members(self._tree) if isinstance(item, Stateful)
        }

    @cached_property
    def _holds(self) -> list[Hold]:
        return holds(self._tree)

    def _prefixes(self, module: object) -> tuple[str, ...]:
        """What the names of its contents start with."""
        return tuple(name and f"{name}." for name in self._names.get(id(module), ()))

    def set_tensor(self, field: Variable, value: TensorLike, name: str) -> None:
        """A tensor brings its own dtype and device; plain data takes the field's."""
        if not _is_ready(value, field):
            value = self._prepared(field, value, name)
        self._fields.append(field)
        self._values.append(value._data)

    def _prepared(self, field: Variable, value: TensorLike, name: str) -> Tensor:
        if not is_tensor(value):
            value = field._fit(value, repr(name))
        elif value.shape != field.shape:
            raise ShapeError(f"expected {name!r} to keep shape {field.shape}, got {value.shape}")
        elif value.is_floating != field.is_floating:
            raise DTypeError(
                f"{name!r} cannot turn from {field.dtype} into {value.dtype}; "
                "return None for fields that are not floating"
            )
        elif isinstance(field, Field) and field.admitted(value.dtype) != value.dtype:
            value = value.to(field.admitted(value.dtype))
        value = in_scheme(value, (field if self._keeps_schemes else value).scheme, repr(name))
        field._admit(value)
        return value

    def set_scalar(self, slot: ScalarSlot, value: object, name: str) -> None:
        edits.forbid_while_tracing(f"the scalar {name!r}")
        self._scalars.append((slot, slot.admit(value, repr(name))))

    def set_module(self, old: Stateful, new: object, name: str) -> None:
        edits.forbid_while_tracing(f"the module {name!r}")
        if not isinstance(new, Stateful):
            raise DTypeError(f"expected a module to replace {name!r}, got {type(new).__name__}")
        for part, _ in members(new):
            if part is not old and name.startswith(self._prefixes(part)):
                raise StructureError(f"the replacement for {name!r} holds a module that holds it")
        for function, part, _ in self._holds:
            if part is old and not function.startswith(self._prefixes(old)):
                raise StructureError(
                    f"the function {function!r} holds {name!r}, and would go on using it after "
                    "the replacement; look the module up where it is called"
                )
        self._modules.append((old, new))

    def catching_freezes(self, visit: Callable[[], None]) -> None:
        """Puts off what `visit` freezes until the commit: `LoRA` freezes what it wraps."""
        before: list[tuple[object, str, Any]] = [
            (item, flag, getattr(item, flag))
            for item, _ in members(self._tree)
            for flag in ("requires_grad", "_would_train", "statistics_frozen")
            if hasattr(item, flag)
        ]
        try:
            visit()
            self._take_back(before)
        except BaseException:  # unlike `finally`, this covers a signal that comes just before it
            self._take_back(before)
            raise

    @atomic()
    def _take_back(self, before: list[tuple[object, str, Any]]) -> None:
        for item, flag, was in before:
            if getattr(item, flag) != was:
                self._flags.append((item, flag, getattr(item, flag)))
                setattr(item, flag, was)

    def for_a_copy(self) -> Self:
        """The same changes, to an independent copy of the tree."""
        memo = {id(self._values): self._values}  # values never change
        return deepcopy((self, Snapshot(self._tree)), memo)[0]

    @atomic()
    def commit(self) -> Tree:
        """Returns the tree, which is a new object only if its root was replaced."""
        for field, value in zip(self._fields, self._values, strict=True):
            field._write(Tensor.wrap(value))
        for item, flag, setting in self._flags:
            setattr(item, flag, setting)
        for (owner, key), scalar in self._scalars:
            setattr(owner, key, scalar)
        if not self._modules:
            return self._tree
        return _substituted(self._tree, {id(old): new for old, new in self._modules})


def _is_ready(value: TensorLike, field: Variable) -> TypeGuard[Tensor]:
    """The usual case, which needs no further look: floats on the CPU, outside of any trace."""
    if type(value) is not Tensor or value._tracked or modes.trace is not None:
        return False
    old, new = field._data, value._data
    if type(new) is not np.ndarray or new.shape != old.shape or getattr(old, "scheme", None):
        return False
    return new.dtype is old.dtype or (
        is_floating(new.dtype)
        and is_floating(old.dtype)
        and not getattr(field, "full_precision", True)
    )


def _substituted(tree: Tree, replacements: Mapping[int, object]) -> Tree:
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
        put: Any = setattr if isinstance(value, Stateful) else setitem
        for key, old in list(value._members() if isinstance(value, Stateful) else children(value)):
            if (new := renew(old, wrapped)) is not old:
                put(value, key, new)
        return value

    return renew(tree, frozenset())
