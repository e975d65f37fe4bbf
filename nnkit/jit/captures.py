"""Finds everything that a traced function can read without being passed it, and guards it.

A read such as `config.alpha` is guarded as just that. A value that is used in any other way has
escaped, and all that it holds is guarded. The user's own functions and methods are followed.
"""

import array
import inspect
import os
import random
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Mapping, Sequence, Set
from contextvars import ContextVar
from functools import partial
from operator import attrgetter, itemgetter, methodcaller
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from nnkit.autograd.base import TensorBase
from nnkit.fields.state import State
from nnkit.fields.stateful import Stateful, StatefulType
from nnkit.jit import guards
from nnkit.jit.guards import MISSING, Getter, Guard, Guards, ValueGuard, follow
from nnkit.jit.ownership import Ownership
from nnkit.jit.reads import Access, attribute, reads_of
from nnkit.jit.values import is_plain, same

_NOT_DURING_A_CALL = {"__init__", "__new__", "__post_init__", "__repr__", "__str__", "__eq__"}
_CONTENTS = attrgetter("cell_contents")


class Captures:
    """Call `call` and `escape` for the roots, then `finish`.

    `steady` guards must hold from one trace to the next, or the function changes what it reads.
    """

    def __init__(self) -> None:
        self.guards, self.own = Guards(), Ownership()
        self.steady: list[Guard] = []
        self._seen: dict[object, object] = {}  # keeps each alive, so that no id is reused
        self._work: deque[Callable[[], None]] = deque()
        self._mentioned = {"forward"}
        self._unmentioned: list[tuple[str, Callable[[], None]]] = []

    def finish(self) -> None:
        while self._work:
            self._work.popleft()()
            if not self._work:
                waiting, self._unmentioned = self._unmentioned, []
                for name, job in waiting:
                    if name in self._mentioned or "getattr" in self._mentioned:
                        self._work.append(job)
                    else:
                        self._unmentioned.append((name, job))

    def _is_new(self, key: object, value: object) -> bool:
        is_new = key not in self._seen
        self._seen[key] = value
        return is_new

    def call(self, label: str, function: Any, arguments: Sequence[object] = ()) -> None:
        """Notes that `function` may be called, with these first positional arguments."""
        if isinstance(function, MethodType):
            self.call(label, function.__func__, [function.__self__, *arguments])
            return
        if isinstance(function, partial):
            self.call(label, function.func, [*function.args, *arguments])
            self.escape(label, tuple(function.keywords.values()))
            return
        if (wrapped := _wrapped_by(function)) is not None:  # a decorator passes its arguments on
            self.call(label, wrapped, arguments)
            arguments = ()
        if isinstance(function, FunctionType) and function in self.own:
            if self._is_new((id(function), *map(id, arguments)), (function, arguments)):
                self._work.append(partial(self._scan, function, arguments))
        elif wrapped is None:
            cells = (function.__closure__ or ()) if isinstance(function, FunctionType) else ()
            self.escape(label, (*arguments, *(follow(cell, [_CONTENTS]) for cell in cells)))
            self.escape(label, None if isinstance(function, FunctionType) else function)

    def _scan(self, function: FunctionType, arguments: Sequence[object]) -> None:
        code = function.__code__
        reads, mentioned = reads_of(code)
        self._mentioned |= mentioned
        self._guard(f"the code of {function.__name__}", function, [attrgetter("__code__")])
        bound = dict(zip(code.co_varnames[: code.co_argcount], arguments, strict=False))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        self.escape(
            f"the arguments of {function.__name__}", (*arguments[code.co_argcount :], *defaults)
        )
        if "super" in mentioned and arguments:
            self._on_mention(code.co_varnames[0], arguments[0])
        for name, scope, chain in reads:
            if scope == "import":
                self.escape(name, sys.modules.get(name))
            elif scope == "global" and name in function.__globals__:
                self._read(function.__globals__, Access(name, itemgetter(name)), *chain)
            elif scope == "local" and name in cells:
                self._read(cells[name], Access(name, _CONTENTS), *chain)
            elif scope == "local" and name in bound:
                self._read(bound[name], Access(name, _itself), *chain)

    def _read(self, start: object, *chain: Access) -> None:
        """Guards as much of a chain as gives a lasting value; that value escapes."""
        label, value = "", start
        getters: list[Getter] = []
        for spelling, get in chain:
            if (
                getters
                and isinstance(value, Stateful | TensorBase)
                and not isinstance(value, State)
            ):
                break  # guarded whole, at no cost per call
            if getters and type(value) in (list, deque) and spelling == "{}.append":
                return  # a log
            found = follow(value, [get])
            if not same(found, follow(value, [get])):  # made anew each time, from `value`
                break
            label, value = spelling.replace("{}", label, 1), found
            getters.append(get)
        if getters != [_itself] and (guard := self._guard(label, start, getters)):
            self.steady += [guard] if is_plain(value) else []
        self.escape(label, value)

    def _guard(self, label: str, start: object, getters: Sequence[Getter]) -> Guard | None:
        if not self._is_new((id(start), label), start):
            return None
        guard = ValueGuard(label, start, getters)
        is_settled = isinstance(start, StatefulType) and len(getters) == 1
        (self.guards.settled if is_settled else self.guards.live).append(guard)
        return guard

    def escape(self, label: str, value: object, in_module: bool = False) -> None:
        if not is_plain(value) and value is not MISSING and self._is_new(id(value), value):
            self._work.append(partial(self._guard_whole, label, value, in_module))

    def _guard_whole(self, label: str, value: Any, in_module: bool) -> None:
        if isinstance(value, TensorBase):
            kind = self.guards.settled if value.is_mutable else self.guards.live
            kind.append(guards.tensor_guard(label, value))
        elif isinstance(value, FunctionType | MethodType | partial) or _wrapped_by(value):
            self.call(label, value)
        elif isinstance(value, BuiltinMethodType):
            self.escape(label, value.__self__)
        elif isinstance(value, type | ModuleType):
            self._on_mention(label, value)
        elif isinstance(value, ContextVar):
            self._read(value, Access(label, methodcaller("get", None)))
        elif isinstance(value, random.Random | np.random.RandomState | np.random.Generator):
            self.steady.append(guards.generator_guard(label, value))
        else:
            guard, items = _guard_contents(label, value)
            self.guards.live += [guard] if guard else []
            self.steady += [guard] if guard and in_module else []
            for name, child in (items | self._guard_attributes(label, value)).items():
                self.escape(name, child, in_module or isinstance(value, Stateful))

    def _guard_attributes(self, label: str, value: object) -> dict[str, object]:
        attributes = getattr(value, "__dict__", {})
        guard = guards.mapping_guard(label, partial(getattr, value, "__dict__", {}), ".{}")
        if isinstance(value, Stateful):
            self.own.adopt(type(value))
            self.guards.settled.append(guard)
        elif type(value) in self.own or isinstance(value, SimpleNamespace | Namespace):
            self.guards.live += [guard] if hasattr(value, "__dict__") else []
        else:  # a library's object: its private state is its own affair, and may be endless
            for name, child in attributes.items():
                if not name.startswith("_") and _is_data(child):
                    self._guard(f"{label}.{name}", value, [attrgetter(name)])
                    self.escape(f"{label}.{name}", child)
            return {}
        self._on_mention(label, value)
        return {f"{label}.{name}": child for name, child in attributes.items()}

    def _on_mention(self, label: str, owner: object) -> None:
        """Follows the methods and class attributes of `owner` whose names some code mentions."""
        home = owner if isinstance(owner, type | ModuleType) else type(owner)
        for place in getattr(home, "__mro__", [home]):
            for name, member in list(vars(place).items()) if place in self.own else ():
                job = partial(self._follow_member, label, owner, name, member)
                if inspect.ismemberdescriptor(member):  # one of its __slots__
                    self._work.append(job)
                elif not name.startswith("__"):
                    self._unmentioned.append((name, job))
                elif isinstance(member, FunctionType) and (
                    home is owner or name not in _NOT_DURING_A_CALL
                ):
                    self._work.append(job)

    def _follow_member(self, label: str, owner: object, name: str, member: Any) -> None:
        label = f"{label}.{name}"
        bound = [] if isinstance(owner, type | ModuleType) else [owner]
        home = type(owner) if bound else owner
        self._guard(f"{getattr(home, '__name__', '')}.{name}", home, [attrgetter(name)])
        if isinstance(member, property):
            self.call(label, member.fget, bound)
        elif isinstance(member, staticmethod | classmethod):
            self.call(label, getattr(owner, name))
        elif isinstance(member, FunctionType) or _wrapped_by(member):
            self.call(label, member, bound)
        elif inspect.ismemberdescriptor(member) and bound:
            self._read(owner, Access(label.removesuffix(f".{name}"), _itself), attribute(name))
        else:
            self.escape(label, member)


def _guard_contents(label: str, value: Any) -> tuple[Guard | None, dict[str, object]]:
    """A container's guard, if it can change, and its items by name."""
    if isinstance(value, np.ndarray | array.array | bytearray):
        return guards.array_guard(label, value), {}
    if isinstance(value, Mapping):
        items = {f"{label}[{key!r}]": child for key, child in value.items()}
        return guards.mapping_guard(label, lambda: value, "[{!r}]"), items
    if isinstance(value, list | tuple | deque | Set):
        items = {f"{label}[{position}]": child for position, child in enumerate(value)}
        return None if isinstance(value, tuple) else guards.items_guard(label, value), items
    return None, {}


def _itself(value: object) -> object:
    return value


def _is_data(value: object) -> bool:
    scalars = (int, float, complex, str, bytes, np.generic, os.PathLike)  # with subclasses
    holders = (tuple, TensorBase, Stateful, np.ndarray)
    return is_plain(value) or isinstance(value, scalars + holders)


def _wrapped_by(value: object) -> Any:
    if isinstance(value, staticmethod | classmethod):
        return None
    wrapped = inspect.getattr_static(value, "__wrapped__", None)
    return wrapped if callable(wrapped) else None
