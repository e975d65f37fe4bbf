"""Finds everything that a traced function can read without being passed it, and guards it.

A read such as `config.alpha` is guarded as just that. A value that is used in any other way has
escaped, and all that it holds is guarded. The user's own functions and methods are followed.
"""

import inspect
import sys
import sysconfig
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Mapping, Sequence, Set
from functools import cache, partial
from operator import attrgetter, itemgetter
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from nnkit.autograd.base import TensorBase
from nnkit.fields.stateful import Stateful
from nnkit.jit import guards
from nnkit.jit.guards import MISSING, Guard, Guards, follow
from nnkit.jit.reads import Access, reads_of
from nnkit.jit.values import is_plain, same

_CONSTRUCTION = {"__init__", "__new__", "__post_init__", "__init_subclass__", "__repr__", "__str__"}


@cache
def _is_installed(package: str) -> bool:
    origin = getattr(sys.modules.get(package), "__file__", None) or ""
    return package != "__main__" and origin.startswith(
        (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
    )


class Captures:
    """Call `call` and `escape` for the roots, then `finish`."""

    def __init__(self) -> None:
        self.guards = Guards()
        self.of_modules: list[Guard] = []  # the containers that modules hold
        self._seen: dict[object, object] = {}  # keeps each alive, so that no id is reused
        self._work: deque[Callable[[], None]] = deque()
        self._mentioned = {"forward"}
        self._unmentioned: list[tuple[str, Callable[[], None]]] = []
        self._adopted: set[str] = set()

    def finish(self) -> Guards:
        while self._work:
            self._work.popleft()()
            if not self._work:
                self._work += [job for name, job in self._unmentioned if name in self._mentioned]
                self._unmentioned = [x for x in self._unmentioned if x[0] not in self._mentioned]
        return self.guards

    def adopt(self, thing: object) -> None:
        """Treats the package of `thing` as the user's own, even if it is installed."""
        self._adopted.add(_package_of(thing))

    def _is_own(self, thing: object) -> bool:
        package = _package_of(thing)
        if package == "nnkit" or package in sys.stdlib_module_names:
            return False
        return package in self._adopted or not _is_installed(package)

    def _is_new(self, key: object, value: object) -> bool:
        is_new = key not in self._seen
        self._seen[key] = value
        return is_new

    def call(self, label: str, function: Any, arguments: Sequence[object] = ()) -> None:
        """Notes that `function` may be called, with these first positional arguments."""
        if isinstance(function, MethodType):
            self.call(label, function.__func__, [function.__self__, *arguments])
        elif isinstance(function, partial):
            self.call(label, function.func, [*function.args, *arguments])
            self.escape(label, tuple(function.keywords.values()))
        elif isinstance(function, FunctionType) and self._is_own(function):
            if self._is_new((id(function), *map(id, arguments)), (function, arguments)):
                self._work.append(partial(self._scan, function, arguments))
        elif wrapped := inspect.getattr_static(function, "__wrapped__", None):
            self.call(label, wrapped, arguments)
        else:
            self.escape(label, tuple(arguments))
            if isinstance(function, FunctionType):
                cells = [follow(x, [_CONTENTS]) for x in function.__closure__ or ()]
                self.escape(label, tuple(cells))
            else:
                self.escape(label, function)

    def _scan(self, function: FunctionType, arguments: Sequence[object]) -> None:
        code = function.__code__
        reads, mentioned = reads_of(code)
        self._mentioned |= mentioned
        bound = dict(zip(code.co_varnames[: code.co_argcount], arguments, strict=False))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        # What is passed on as *args, or through super(), is read under names that are unknown here.
        unnamed = arguments if "super" in mentioned else arguments[code.co_argcount :]
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        self.escape(f"an argument of {function.__name__}", (*unnamed, *defaults))
        for name, is_global, chain in reads:
            if is_global and name in function.__globals__:
                self._read(function.__globals__, Access(name, itemgetter(name)), *chain)
            elif not is_global and name in cells:
                self._read(cells[name], Access(name, _CONTENTS), *chain)
            elif not is_global and name in bound:
                self._read(bound[name], Access(name, _itself), *chain)

    def _read(self, start: object, *chain: Access) -> None:
        """Guards as much of a chain as gives a lasting value; that value escapes."""
        label, value = "", start
        getters: list[guards.Getter] = []
        for spelling, get in chain:
            found = follow(value, [get])
            spelled = spelling.replace("{}", label, 1)
            if getters and isinstance(value, Stateful | TensorBase):
                break
            if isinstance(found, MethodType) and getters:
                self.call(spelled, found)
                value = None
                break
            if not same(found, follow(value, [get])):  # made anew each time, from `value`
                break
            label, value = spelled, found
            getters.append(get)
        if getters != [_itself] and self._is_new((id(start), label), start):
            self.guards.live.append(guards.ValueGuard(label, start, getters))
        self.escape(label, value)

    def escape(self, label: str, value: object, in_module: bool = False) -> None:
        if not is_plain(value) and value is not MISSING and self._is_new(id(value), value):
            self._work.append(partial(self._guard_whole, label, value, in_module))

    def _guard_whole(self, label: str, value: Any, in_module: bool) -> None:
        guard, children = None, {}
        if isinstance(value, TensorBase):
            kind = self.guards.settled if value.is_mutable else self.guards.live
            kind.append(guards.tensor_guard(label, value))
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            guard = guards.array_guard(label, value)
        elif isinstance(value, Mapping) and not isinstance(value, Stateful):
            guard = guards.mapping_guard(label, lambda: value, "[{!r}]")
            children = {f"{label}[{key!r}]": child for key, child in value.items()}
        elif isinstance(value, list | tuple | deque | Set):
            guard = None if isinstance(value, tuple) else guards.items_guard(label, value)
            children = {f"{label}[{n}]": child for n, child in enumerate(value)}
        elif isinstance(value, FunctionType | MethodType | partial) or _is_wrapper(value):
            self.call(label, value)
        elif isinstance(value, BuiltinMethodType):
            self.escape(label, value.__self__)
        elif isinstance(value, type | ModuleType):
            self._on_mention(label, value)
        else:
            children = self._guard_object(label, value)
            in_module = isinstance(value, Stateful)
        if guard is not None:
            self.guards.live.append(guard)
            self.of_modules += [guard] if in_module else []
        for name, child in children.items():
            self.escape(name, child, in_module)

    def _guard_object(self, label: str, value: object) -> dict[str, object]:
        attributes = getattr(value, "__dict__", {})
        if isinstance(value, Stateful):
            self.adopt(type(value))
            self.guards.settled.append(guards.mapping_guard(label, partial(vars, value), ".{}"))
        elif not (self._is_own(type(value)) or isinstance(value, SimpleNamespace | Namespace)):
            # A library's object: its private state is its own affair, and may be endless.
            for name in attributes:
                if not name.startswith("_") and _is_data(attributes[name]):
                    self._read(value, Access(label, _itself), _attribute(name))
            return {}
        elif hasattr(value, "__dict__"):
            self.guards.live.append(guards.mapping_guard(label, partial(vars, value), ".{}"))
        self._on_mention(label, value)
        return {f"{label}.{name}": child for name, child in attributes.items()}

    def _on_mention(self, label: str, owner: object) -> None:
        """Follows the methods and class attributes of `owner` whose names some code mentions."""
        home = owner if isinstance(owner, type | ModuleType) else type(owner)
        places = [place for place in getattr(home, "__mro__", [home]) if self._is_own(place)]
        for place in places:
            for name, member in list(vars(place).items()):
                job = partial(self._follow_member, label, owner, name, member)
                if not name.startswith("__"):
                    self._unmentioned.append((name, job))
                elif isinstance(member, FunctionType) and (
                    home is owner or name not in _CONSTRUCTION
                ):
                    self._work.append(job)

    def _follow_member(self, label: str, owner: object, name: str, member: Any) -> None:
        bound = [] if isinstance(owner, type | ModuleType) else [owner]
        if isinstance(member, property):
            self.call(f"{label}.{name}", member.fget, bound)
        elif isinstance(member, staticmethod | classmethod):
            self.call(f"{label}.{name}", getattr(owner, name))
        elif isinstance(member, FunctionType) or _is_wrapper(member):
            self.call(f"{label}.{name}", member, bound)
        elif name not in (vars(owner) if bound and hasattr(owner, "__dict__") else ()):
            self.guards.live.append(guards.ValueGuard(f"{label}.{name}", owner, [attrgetter(name)]))
            self.escape(f"{label}.{name}", follow(owner, [attrgetter(name)]))


_CONTENTS = attrgetter("cell_contents")


def _itself(value: object) -> object:
    return value


def _attribute(name: str) -> Access:
    return Access(f"{{}}.{name}", attrgetter(name))


def _is_data(value: object) -> bool:
    return is_plain(value) or isinstance(value, tuple | TensorBase | Stateful | np.ndarray)


def _is_wrapper(value: object) -> bool:
    return inspect.getattr_static(value, "__wrapped__", None) is not None


def _package_of(thing: object) -> str:
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", "")
    return (name or "").partition(".")[0]
