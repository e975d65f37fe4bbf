"""Guards all that the code of a trace could read without being passed it, or refuses the trace.

A read such as `config.alpha` is guarded as just that. A value that is used in any other way has
escaped, and all that it holds is guarded. One whose state cannot be seen, such as a clock or an
iterator, is an error. What is merely held by an escaped object, under a name that no code read, has
no `site`, and is never an error.
"""

import array
import gc
import logging
import random
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, MappingView, Sequence
from contextvars import ContextVar
from functools import cache, partial
from importlib.util import resolve_name
from inspect import getattr_static
from io import IOBase
from operator import methodcaller
from threading import Lock, RLock, local
from types import (
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple
from weakref import ProxyTypes, ref

import numpy as np

from nnkit.autograd.gradients import Gradients
from nnkit.backends.sharing import is_foreign
from nnkit.core.storage import TensorBase
from nnkit.errors import CompileError
from nnkit.fields.state import State
from nnkit.fields.stateful import Stateful, StatefulType
from nnkit.jit.guards import checks
from nnkit.jit.guards.checks import MISSING, Getter, Guards, ValueGuard, follow
from nnkit.jit.guards.coverage import Coverage, Function, Site
from nnkit.jit.guards.objects import (
    attributes_of,
    is_array_like,
    is_guarded_whole,
    is_immutable,
    is_log,
    is_nnkits,
    is_watched_class,
    native_base,
    runs_python,
    slots_of,
)
from nnkit.jit.guards.reads import ANY_NAME, Access, Read, reads_of
from nnkit.jit.guards.trust import Trust, is_impure, is_trusted, trust_in
from nnkit.jit.structure import is_literal, same, summary

_CONTENTS = Access("attribute", "cell_contents")
_MEMOIZED = type(cache(len))
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
_READING_A_GENERATOR = {"getstate", "get_state", "state", "copy", "deepcopy"}
_READING_A_LEVEL = {"isEnabledFor", "getEffectiveLevel"}
# Classes in C that hold nothing but their attributes, or that are handled by kind.
_TRANSPARENT = (object, SimpleNamespace, local, type(Lock()), type(RLock()), np.ufunc)
_OF_CONSTANTS = ("builtins", "operator", "typing", "types", "_abc", "numpy")  # markers, descriptors
_VIEWS = (MappingProxyType, MappingView)
_WRAPPERS = {
    partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    MethodWrapperType: ("__self__",),
}


class Observation(NamedTuple):
    """What a trace left in some state that it reads. Each trace must leave the same."""

    label: str
    summary: object
    site: Site


class Captures:
    """Give `call` and `escape` the roots, then `finish`."""

    def __init__(self, coverage: Coverage) -> None:
        self.guards = Guards()
        self.observations: list[Observation] = []
        self.refusal: CompileError | None = None
        self._coverage = coverage
        self._seen: dict[object, object] = {}  # keeps each alive, so that no id is reused
        self._work: deque[Callable[[], None]] = deque()
        self._reads = {x: reads_of(x.code, x.offsets.keys()) for x in coverage.functions.values()}
        self._found: set[Function] = set()  # those whose closures and defaults are guarded
        self._attributes: dict[str, list[tuple[Read, Function]]] = defaultdict(list)
        self._globals: dict[str, set[Site]] = defaultdict(set)
        self._prefixes: dict[str, Site] = {}  # of the names that code computes and looks up
        self._type_table: Site | None = None  # where code uses a container of `np.ndarray`
        for function, reads in self._reads.items():
            for read in reads:
                if read.name.endswith(ANY_NAME):
                    self._attributes[ANY_NAME].append((read, function))
                    if not _is_in_trusted_module(read, function):
                        self._prefixes.setdefault(read.name[:-1], function.site(read.line))
                elif read.scope == "attribute":
                    self._attributes[read.name].append((read, function))
                elif read.scope == "global":
                    self._globals[read.name].add(function.site(read.line))
        self._names = {name for code in coverage.trusted.values() for name in code.co_names}
        self._names |= self._attributes.keys()
        for function in self._reads:
            self._read_globals(function)
        for lookup in coverage.lookups.values():
            self._look_up_again(*lookup)
        if coverage.entropy:
            self._refuse(coverage.entropy, "asks the system for a random seed", _DRAW)
        if coverage.may_draw:
            self._observe_global_generators(coverage.may_draw)

    def finish(self, used: Iterable[object]) -> None:
        """`used` has the modules and fields of the trace, which trusted code may have held."""
        self._drain()
        for value in used:
            self.escape(f"a {type(value).__name__}", value, None)
        for plugin, site in self._coverage.plugins.values():
            if (id(plugin), False) not in self._seen and not isinstance(plugin, Stateful):
                self._receive(f"a {type(plugin).__name__}", plugin, site)
        self._drain()
        # A function that ran, though nothing that was read leads to it: trusted code held it.
        inner = {id(constant) for x in self._reads for constant in x.code.co_consts}
        if lost := [
            x.code for x in self._reads if x not in self._found and id(x.code) not in inner
        ]:
            for holder in gc.get_referrers(*lost):
                if isinstance(holder, FunctionType):
                    self.call(holder.__name__, holder, (), None)
            self._drain()
        self.guards.changed()  # vouches for the state as it is now

    def refuse_exact_type_tests(self) -> None:
        """An array's proxy passes `isinstance`, but nothing can make `type` give `np.ndarray`."""
        for function, reads in self._reads.items():
            if any(read.name == "type" and read.scope == "global" for read in reads):
                sites = {function.site(read.line) for read in reads if read.name == "ndarray"}
                for site in {*sites, self._type_table} - {None, *self._globals["isinstance"]}:
                    self.refusal = CompileError(
                        f"{site}: type(x) is never np.ndarray inside a compiled function; "
                        "write isinstance(x, np.ndarray)"
                    )

    def _reflection(self, name: str) -> Site | None:
        """Where code may look `name` up, having computed it."""
        return next((site for x, site in self._prefixes.items() if name.startswith(x)), None)

    def _drain(self) -> None:
        while self._work:
            self._work.popleft()()

    def _is_new(self, key: object, value: object) -> bool:
        is_new = key not in self._seen
        self._seen[key] = value
        return is_new

    def _refuse(self, site: Site | None, deed: str, remedy: str) -> None:
        if site is not None and self.refusal is None:
            self.refusal = unrepeatable(site, deed, remedy)

    def _guard(
        self, label: str, start: object, getters: Sequence[Getter], settled: bool = False
    ) -> Any:
        """Gives the value that is guarded."""
        key = id(start), *[repr(x) if isinstance(x, Access) else id(x) for x in getters]
        if key not in self._seen:
            guard = self._seen[key] = ValueGuard(label, start, getters)
            (self.guards.settled if settled else self.guards.live).append(guard)
        return self._seen[key].expected  # type: ignore[attr-defined]

    def _observe(self, label: str, value: object, site: Site | None) -> None:
        if site is not None:
            self.observations.append(Observation(label, summary(value), site))

    def _use(self, label: str, value: object, site: Site | None) -> None:
        self._observe(label, value, site)
        self.escape(label, value, site)

    # Functions

    def call(
        self, label: str, function: Any, arguments: Sequence[object], site: Site | None
    ) -> None:
        """Notes that `function` may be called, with these first positional arguments."""
        if isinstance(function, MethodType):
            self.call(label, function.__func__, [function.__self__, *arguments], site)
        elif type(function) is partial:
            self.call(label, function.func, [*function.args, *arguments], site)
            self.escape(label, function.keywords, site)
        elif isinstance(function, FunctionType) and not is_trusted(function):
            if ran := self._coverage.functions.get(_key(function.__code__, function.__globals__)):
                self._work.append(partial(self._read_closure, ran, function, arguments))
        elif callable(wrapped := getattr_static(function, "__wrapped__", None)):
            self.call(label, wrapped, arguments, site)  # a decorator passes its arguments on
            self.escape(label, function, site)
        else:
            self.escape(label, (function, *arguments), site)

    def _read_globals(self, function: Function) -> None:
        builtins = set()
        for read in self._reads[function]:
            if read.scope == "import":
                name = resolve_name(read.name, function.globals.get("__package__"))
                self._read(read._replace(name=name), function, sys.modules, Access("item", name))
            elif read.scope == "global":
                is_global = read.name in function.globals
                builtins |= set() if is_global else {read.name}
                home = function.globals if is_global else function.builtins
                self._read(read, function, home, Access("item", read.name))
        if builtins:  # a global of the same name would hide one
            hidden = methodcaller("isdisjoint", tuple(builtins))
            self._guard("a global that hides a built-in", function.globals.keys(), [hidden])

    def _read_closure(
        self, ran: Function, function: FunctionType, arguments: Sequence[object]
    ) -> None:
        code, name = ran.code, function.__name__
        site = ran.site(code.co_firstlineno)
        if not self._is_new((id(function), *map(id, arguments)), (function, arguments)):
            return
        self._guard(f"the code of {name}", function, [Access("attribute", "__code__")])
        for defaults in ("__defaults__", "__kwdefaults__"):
            if getattr(function, defaults):
                label = f"the defaults of {name}"
                self.escape(
                    label, self._guard(label, function, [Access("attribute", defaults)]), site
                )
        self._found.add(ran)
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._bind(ran, variable, cell, _CONTENTS)
        self._bind_arguments(ran, arguments)

    def _bind_arguments(self, function: Function, arguments: Sequence[object]) -> None:
        code = function.code
        for name, value in zip(code.co_varnames[: code.co_argcount], arguments, strict=False):
            self._bind(function, name, value)
        extras = tuple(arguments[code.co_argcount :])
        self.escape(f"the arguments of {code.co_name}", extras, function.site(code.co_firstlineno))

    def _bind(self, function: Function, name: str, start: object, *first: Access) -> None:
        """Notes that a variable may hold this value, wherever it or an inner function reads it."""
        code = function.code
        if not self._is_new((function, name, id(start)), start):
            return
        if {"locals", "vars", "eval", "exec"} & set(code.co_names):
            self._read(Read("local", name, code.co_firstlineno), function, start, *first)
        if "super" in code.co_names and name in code.co_varnames[:1]:
            self._receive(name, start, function.site(code.co_firstlineno))
        for read in self._reads[function]:
            if read.scope == "local" and read.name == name:
                self._work.append(partial(self._read, read, function, start, *first))
        for constant in code.co_consts:
            inner = self._coverage.functions.get(_key(constant, function.globals))
            if inner and name in constant.co_freevars:
                self._bind(inner, name, start, *first)

    def _receive(self, label: str, value: object, site: Site) -> None:
        """Notes that methods of `value` ran. If all were watched, it has not escaped."""
        if not is_watched_class(type(value)):
            self.escape(label, value, site)
        elif self._is_new(("receiver", id(value)), value):
            self._guard(f"the class of {label}", value, [type])
            self.escape(type(value).__name__, type(value), site)
            for function in self._reads:
                if id(value) in function.receivers:
                    self._bind_arguments(function, [value])

    # Chains

    def _read(
        self, read: Read, function: Function, start: object, *first: Access, owner: str = ""
    ) -> None:
        """Guards as much of a chain as runs no Python, and follows the value at its end."""
        label, site = f"{owner}.{read.name}" if owner else read.name, function.site(read.line)
        getters, value = list(first), follow(start, first)
        in_module = isinstance(start, Stateful) and not isinstance(start, State)
        chain, is_used = list(read.chain), in_module or not read.only_writes
        while chain and value is not MISSING:
            access = chain[0]
            if isinstance(value, Stateful | TensorBase) and not isinstance(value, State):
                is_used = True
                break  # guarded whole, at no cost per call
            if not in_module and is_log(value, chain):
                return
            if access.kind == "any item" or runs_python(value, access):
                break
            found = follow(value, [access])
            if not same(found, follow(value, [access])):  # made anew each time, from `value`
                break
            label, value = access.spelled(label), found
            getters.append(chain.pop(0))
        if not is_used and not chain:
            return
        if getters and not (owner and is_guarded_whole(start)):
            self._guard(label, start, getters)
        self._observe(label, value, site)
        if chain and (id(value), repr(chain[0])) in self._coverage.lookups:
            return
        if chain and chain[0].kind != "any item":
            self._receive(label, value, site)
        elif isinstance(value, MethodType) and not is_trusted(value.__func__):
            self.call(label, value, (), site)
        elif not (chain or in_module or callable(value)) and (
            aliases := _aliases(read, function, value)
        ):
            for holder, name in aliases:
                self._bind(holder, name, value)
        else:
            self.escape(label, value, site)

    def _look_up_again(self, owner: object, access: Access, site: Site) -> None:
        label = access.spelled(f"a {type(owner).__name__}")
        if same(follow(owner, [access]), follow(owner, [access])):
            self._use(label, self._guard(label, owner, [access]), site)
        else:
            self._guard_opaque(label, owner, site)
            self._observe_global_generators(site)

    def _read_attributes(self, label: str, value: Any, names: Iterable[str]) -> None:
        """Whatever any code read under one of these names may have been read from `value`."""
        for name in list(names):
            for read, function in self._attributes.get(name, ()):
                self._read(read, function, value, Access("attribute", name), owner=label)

    # Whole values

    def escape(self, label: str, value: object, site: Site | None) -> None:
        is_inert = value is MISSING or (is_literal(value) and not hasattr(value, "__dict__"))
        if not is_inert and self._is_new((id(value), site is None), value):
            self._work.append(partial(self._guard_whole, label, value, site))

    def _guard_whole(self, label: str, value: Any, site: Site | None) -> None:
        kind = type(value)
        if issubclass(kind, TensorBase):
            self._guard(label, value, [checks.tensor_type], settled=value.is_mutable)
            if type(value._data) is np.ndarray and is_foreign(value._data) and not value.is_mutable:
                self.escape(label, value._data, site)  # another library may write to it
            if not is_trusted(kind):
                self._guard_instance(label, value, site)
        elif issubclass(kind, type):
            self._guard_class(value, site)
        elif issubclass(kind, ModuleType):
            self._guard_module(label, value, site)
        elif kind is FunctionType:
            self._guard_function(label, value, site)
        elif kind in (MethodType, partial):
            self.call(label, value, (), site)
        elif kind in ProxyTypes:
            self.escape(label, value.__repr__.__self__, site)
        elif issubclass(kind, _GENERATORS):
            self._guard_generator(label, value, site)
        elif issubclass(kind, IOBase):
            self._require_output(label, value, site)
        elif issubclass(kind, logging.Logger):
            if _READING_A_LEVEL & self._attributes.keys():
                self._guard(f"the level of {label}", value, [kind.getEffectiveLevel])
                self._guard("the disabled level", value.manager, [Access("attribute", "disable")])
        elif is_array_like(value) and not issubclass(kind, np.ndarray | np.generic | memoryview):
            self._guard_opaque(label, value, site)
            if site is not None:
                self._observe_global_generators(site)
        elif trust_in(kind.__module__) is not Trust.OUTPUT:
            self._guard_native_part(label, value, site)
            self._guard_instance(label, value, site)

    def _guard_function(self, label: str, function: FunctionType, site: Site | None) -> None:
        self._read_attributes(label, function, vars(function).keys() - {"__wrapped__"})
        if self._globals["getattr"] or self._globals["hasattr"]:
            self._guard(f"the attributes of {label}", function, [vars, Access("length")])
        module = function.__globals__.get("__name__")
        if not is_trusted(function):
            self.call(label, function, (), site)
        elif is_impure(module, function.__name__):
            self._refuse_call(site, module, function.__name__)
        elif trust_in(module) is Trust.PURE:
            for cell in function.__closure__ or ():
                held = follow(cell, [_CONTENTS])
                if callable(held) or not is_nnkits(type(held)):
                    self.escape(label, held, None)
        self.escape(label, vars(function).get("__wrapped__"), site)

    def _guard_module(self, label: str, module: ModuleType, site: Site | None) -> None:
        """Only by the names that code read, since modules lead to all other modules."""
        if self._is_new(("module", id(module)), module):
            self._read_attributes(label, module, vars(module))
            if not is_trusted(module):
                self._guard(f"the names in {label}", vars(module), [Access("length")])
        if site is None or ANY_NAME not in self._attributes:
            return
        if module in (random, np.random):
            self.escape(label, module.random, site)
        elif self._prefixes and not is_trusted(module):
            self.guards.live.append(checks.mapping_guard(label, partial(vars, module), ".{}"))
            for name, member in list(vars(module).items()):
                if not name.startswith("__"):
                    self._use(
                        f"{label}.{name}", member, None if isinstance(member, ModuleType) else site
                    )

    def _guard_class(self, kind: type, site: Site | None) -> None:
        base = native_base(kind)
        is_tested_for = site in self._globals["isinstance"] or issubclass(kind, BaseException)
        if not is_tested_for and is_impure(base.__module__, base.__name__):
            self._refuse_call(site, kind.__module__, kind.__name__)
        self._guard_members(kind)

    def _guard_members(self, kind: type) -> None:
        for place in kind.__mro__:
            if not self._is_new(("class", id(place)), place):
                continue
            settled, members = isinstance(place, StatefulType), vars(place)
            if is_trusted(place) and not settled:
                for name in self._attributes.keys() & members.keys():
                    if is_impure(place.__module__, name):
                        read, function = self._attributes[name][0]
                        self._refuse_call(function.site(read.line), place.__module__, name)
                continue
            if is_immutable(place):
                continue
            self._guard(f"the members of {place.__name__}", members, [Access("length")], settled)
            for name, member in list(members.items()):
                self._guard_member(place, name, member, settled)
            if not is_trusted(type(place)):
                self._guard_members(type(place))

    def _guard_member(self, place: type, name: str, member: Any, settled: bool) -> None:
        label, is_special = f"{place.__name__}.{name}", name.startswith("__") and name[-2:] == "__"
        is_data = not hasattr(type(member), "__get__")
        reflection = self._reflection(name) if is_data and not is_special else None
        if isinstance(member, FunctionType) and not is_trusted(member):
            is_needed = _key(member.__code__, member.__globals__) in self._coverage.functions
        else:
            is_needed = reflection is not None or (name in self._names and not is_special)
        if is_needed or settled:
            self._guard(label, vars(place), [Access("item", name)], settled)
        if is_trusted(place) and (not callable(member) or is_trusted(member)):
            return  # nnkit's own, and not patched
        if is_needed:
            self._use(label, member, reflection)
        if is_data or isinstance(member, staticmethod):
            for read, function in self._attributes.get(name, ()):
                if not read.only_writes:
                    self._use(label, member, function.site(read.line))

    def _guard_instance(self, label: str, value: Any, site: Site | None) -> None:
        kind = type(value)
        self._guard_members(kind)
        attributes = attributes_of(value)
        if isinstance(value, Gradients):
            self.guards.live.append(checks.mapping_guard(label, lambda: value._entries, "[...]"))
        elif is_nnkits(kind) and not isinstance(value, Stateful):
            # What is private, or in a slot, is a cache or a constant.
            for name, child in getattr(value, "__dict__", {}).items():
                if not name.startswith("_") and _is_data(child):
                    self._guard(f"{label}.{name}", value, [Access("attribute", name)])
                    self.escape(f"{label}.{name}", child, None)
            self.escape(label, attributes.get("__wrapped__"), site)
            return
        if self._is_new(("instance", id(value)), value):
            self._guard_attribute_values(label, value, attributes)
        is_exposed = site or "training" in attributes or not is_trusted(kind)  # unlike a slot
        if isinstance(value, Stateful) and is_exposed and self._is_new(("vars", id(value)), value):
            self.guards.namespaces.append(vars(value))
        # Trusted code reads the attributes of its own objects, and is not seen to.
        is_unwatched = is_trusted(kind) and not issubclass(kind, SimpleNamespace | Stateful)
        is_whole = is_guarded_whole(value)
        for name, child in attributes.items():
            used = site if is_unwatched else site and self._reflection(name)
            if used and not is_whole:
                self._guard(f"{label}.{name}", value, [Access("attribute", name)])
            if used or is_whole:
                self._use(f"{label}.{name}", child, used)

    def _guard_attribute_values(self, label: str, value: Any, attributes: dict[str, Any]) -> None:
        if isinstance(value, Stateful):
            self.guards.settled.append(checks.mapping_guard(label, partial(vars, value), ".{}"))
            self.guards.settled.append(ValueGuard(label, value, [type]))
        elif attributes or hasattr(value, "__dict__"):
            if not is_immutable(type(value)):
                self._guard(f"the class of {label}", value, [type])
            if is_guarded_whole(value):
                current = partial(attributes_of if slots_of(type(value)) else vars, value)
                self.guards.live.append(checks.mapping_guard(label, current, ".{}"))
            elif hasattr(value, "__dict__"):
                self._guard(f"the attributes of {label}", value, [vars, Access("length")])
                for name in self._names & attributes.keys():  # trusted code may have read it
                    self._guard(f"{label}.{name}", value, [Access("attribute", name)])
        self._read_attributes(label, value, attributes)

    def _guard_native_part(self, label: str, value: Any, site: Site | None) -> None:
        """What an object holds in C, beside its attributes."""
        base = native_base(type(value))
        is_first = self._is_new(("native", id(value)), value)
        if base in _TRANSPARENT or issubclass(base, BaseException):
            return
        if issubclass(base, dict | list | tuple | deque | set | frozenset):
            self._guard_container(label, value, base, site, is_first)
        elif issubclass(base, np.ndarray | np.void | array.array | bytearray | memoryview):
            contents = self._guard(label, value, [checks.array_contents])
            self._observe(label, contents, site)
            self.escape(label, contents[-1], site)
        elif issubclass(base, _VIEWS):
            self.escape(label, tuple(gc.get_referents(value)), site)
        elif base in _WRAPPERS:
            self.escape(label, tuple(getattr(value, name) for name in _WRAPPERS[base]), site)
        elif base is _MEMOIZED:
            self._guard_cache(label, value, site)
        elif issubclass(base, ContextVar | ref):
            get = methodcaller("get", None) if base is ContextVar else methodcaller("__call__")
            self._use(label, self._guard(label, value, [get]), site)
        elif callable(value) and hasattr(value, "__name__"):
            self._guard_builtin(label, value, site)
        elif hasattr(base, "__next__"):
            remedy = "take the item outside the function, and pass it as an argument"
            self._refuse(site, f"uses the iterator {label}", remedy)
        elif base.__hash__ in (None, object.__hash__) and base.__module__ not in _OF_CONSTANTS:
            self._guard_opaque(label, value, site)  # what hashes by value cannot change

    def _guard_container(
        self, label: str, value: Any, base: Any, site: Site | None, is_first: bool
    ) -> None:
        if value is sys.modules:
            self._refuse(site, "looks a module up in sys.modules", "import it by name")
            return
        if issubclass(base, dict):
            # What a subclass stores, whatever its own methods make of that.
            current = (lambda: value) if type(value) is base else lambda: dict(base.items(value))
            guard, pairs = checks.mapping_guard(label, current, "[{!r}]"), list(current().items())
            self.escape(f"a key of {label}", tuple(current()), site)
            if base is defaultdict:
                factory = self._guard(label, value, [Access("attribute", "default_factory")])
                self.escape(label, factory, site)
            self._observe(label, tuple(pairs), site)
        else:
            guard, pairs = checks.items_guard(label, value), list(enumerate(base.__iter__(value)))
            if not issubclass(base, tuple):
                self._observe(label, tuple(base.__iter__(value)), site)
        if any(x is np.ndarray for x in base.__iter__(value)):
            self._type_table = self._type_table or site
        if is_first and not issubclass(base, tuple | frozenset):
            self.guards.live.append(guard)
        for key, child in pairs:
            if not is_literal(child) or hasattr(child, "__dict__"):
                self.escape(f"{label}[{key!r}]" if is_literal(key) else label, child, site)

    def _guard_cache(self, label: str, memoized: Any, site: Site | None) -> None:
        """`functools.cache` shows its results only to the garbage collector."""
        if is_trusted(memoized.__wrapped__):
            return
        held = [x for x in gc.get_referents(memoized) if x is not vars(memoized)]
        *results, entries = [x for x in held if type(x) is dict]
        self.guards.live.append(checks.cache_guard(f"the cache of {label}", entries))
        if memoized.cache_info().maxsize is None:
            results = list(entries.values())
        else:  # each key, its result and a type, and then the rest
            results = held[2 : 1 + 3 * len(entries) : 3]
        self.escape(f"a result of {label}", tuple(results), site)

    def _guard_builtin(self, label: str, function: Any, site: Site | None) -> None:
        if isinstance(function, MethodDescriptorType | WrapperDescriptorType):
            return  # its first argument is guarded
        owner = getattr(function, "__self__", None)
        module = getattr(owner if isinstance(owner, type) else function, "__module__", None)
        if isinstance(owner, IOBase) and function.__name__.startswith(("read", "tell", "get")):
            self._refuse(site, f"reads the file {label.rpartition('.')[0] or label}", _PASS)
        elif not isinstance(owner, type | ModuleType | None):
            self.escape(label.rpartition(".")[0] or label, owner, site)
        elif function is getattr(np.random.mtrand, function.__name__, None):
            self._guard_generator("np.random", _numpys_generator(), site)
        elif is_impure(module, function.__name__):
            self._refuse_call(site, module, function.__name__)

    def _guard_opaque(self, label: str, value: object, site: Site | None) -> None:
        if site is not None:
            contents = self._guard(label, value, [checks.pickled_contents])
            self._observe(label, contents, site)
            if contents is MISSING:
                deed = f"uses {label}, a {type(value).__name__} whose changes cannot be seen"
                self._refuse(site, deed, _PASS)

    def _guard_generator(self, label: str, generator: object, site: Site | None) -> None:
        """A draw from outside changes no result, unless the function looks at the state."""
        label = f"the random state of {label}"
        self._observe(label, follow(generator, [checks.pickled_contents]), site)
        if site is not None and _READING_A_GENERATOR & {*self._attributes, *self._globals}:
            self._guard(label, generator, [checks.pickled_contents])

    def _observe_global_generators(self, site: Site) -> None:
        self._guard_generator("np.random", _numpys_generator(), site)
        if torch := sys.modules.get("torch"):
            state = checks.array_contents(torch.get_rng_state().numpy())
            self._observe("the random state of torch", state, site)

    def _require_output(self, label: str, file: Any, site: Site | None) -> None:
        is_output = file is sys.stdout or file is sys.stderr or site in self._globals["print"]
        if not is_output and follow(file, [methodcaller("readable")]) is True:
            self._refuse(site, f"reads the file {label}", _PASS)

    def _refuse_call(self, site: Site | None, module: object, name: str) -> None:
        name = name if module in (None, "builtins") else f"{str(module).lstrip('_')}.{name}"
        self._refuse(site, f"calls {name}, whose result cannot be guarded", _PASS)


_PASS = "do that outside the function, and pass the result as a tensor argument"
_DRAW = "draw with nn.random in place of np.random or random, or pass the draw as a tensor argument"
_CHANGE = "change it outside and pass it as a tensor, or keep it in a Buffer"


def unrepeatable(site: Site, deed: str, remedy: str) -> CompileError:
    return CompileError(f"{site}: the function {deed}, but later calls run no Python; {remedy}")


def first_change(before: Captures, after: Captures) -> CompileError | None:
    """The error for state that the function both reads and changes."""
    earlier: dict[str, list[object]] = defaultdict(list)
    later: dict[str, list[object]] = defaultdict(list)
    for found, captures in ((earlier, before), (later, after)):
        for observation in captures.observations:
            found[observation.label].append(observation.summary)
    changed = [x for x in after.observations if earlier[x.label] != later[x.label]]
    for label, _, site in sorted(changed, key=lambda x: not earlier[x.label]):
        if label.startswith("the random state"):
            return unrepeatable(site, f"changes {label}", _DRAW)
        return unrepeatable(site, f"changes {label}, which it also uses", _CHANGE)
    return None


def _aliases(read: Read, function: Function, value: object) -> set[tuple[Function, str]]:
    """The variables that take the value of a read, if it goes nowhere else."""
    if isinstance(read.goes_to, int):
        return function.parameters_given(value, read.goes_to)
    return {(function, read.goes_to)} if read.goes_to else set()


def _key(code: CodeType, namespace: object) -> tuple[int, int]:
    return id(code), id(namespace)


def _numpys_generator() -> object:
    return np.random.rand.__self__  # type: ignore[attr-defined]


def _is_in_trusted_module(lookup: Read, function: Function) -> bool:
    owner = follow(function.globals, lookup.chain)
    return isinstance(owner, ModuleType) and is_trusted(owner)


def _is_data(value: object) -> bool:
    return is_literal(value) or isinstance(value, tuple | TensorBase | Stateful | np.ndarray)
