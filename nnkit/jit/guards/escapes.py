"""Guards the whole of a value that has escaped: code may have used it in any way.

State that cannot be seen, as a clock's or an iterator's, is an error at the `site` that uses it.
What an escaped object merely holds, under a name that no code read, has no site and is no error.
"""

import array
import gc
import logging
import random
import sys
import threading
import types
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, MappingView, Sequence
from contextvars import ContextVar
from functools import cache, partial
from io import IOBase
from operator import methodcaller
from typing import Any
from weakref import ProxyTypes, ref

import numpy as np

from nnkit.autograd.gradients import Gradients
from nnkit.backends.sharing import is_foreign
from nnkit.core.storage import TensorBase
from nnkit.errors import CompileError
from nnkit.fields.stateful import Stateful, StatefulType
from nnkit.graph.sizes import fixed, is_symbolic
from nnkit.jit.guards import checks, objects
from nnkit.jit.guards.checks import MISSING, Getter, Guards, ValueGuard, follow
from nnkit.jit.guards.coverage import Coverage, Site
from nnkit.jit.guards.reads import ANY_NAME, CONTENTS, LENGTH, Access, attribute
from nnkit.jit.guards.trust import Trust, is_impure, is_trusted, trust_in
from nnkit.jit.structure import attributes_of, is_literal, slots_of, summary

_PASS = (
    "do that outside the function, and pass the result as a tensor argument, or do it at each "
    "call with nn.callback(lambda: ..., like)"
)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
_READING_A_GENERATOR = {"getstate", "get_state", "state", "copy", "deepcopy"}
_LOCKS = type(threading.Lock()), type(threading.RLock())
_TRANSPARENT = (object, types.SimpleNamespace, threading.local, np.ufunc, *_LOCKS)  # no state in C
_OF_CONSTANTS = ("builtins", "operator", "typing", "types", "_abc", "numpy")  # markers, descriptors
_WRAPPERS = (property, staticmethod, classmethod, partial, types.MethodWrapperType)
_VIEWS = (types.MappingProxyType, MappingView)


class Escapes(ABC):
    """Walks the objects that have escaped. `observed` has what the trace left in those it uses."""

    def __init__(self, coverage: Coverage) -> None:
        self.guards, self.coverage = Guards(), coverage
        self.observed: dict[str, list[object]] = defaultdict(list)
        self.sites: dict[str, Site] = {}  # where each of them is first used
        self.refusal: CompileError | None = None
        self._seen: dict[object, Any] = {}  # keeps each alive, so that no id is reused
        self._work: deque[Callable[[], None]] = deque()
        self._type_table: Site | None = None  # where code uses a container of `np.ndarray`

    @abstractmethod
    def call(self, label: str, function: Any, bound: Sequence[object], site: Site | None) -> None:
        """Notes that `function` may be called, with these first positional arguments."""

    @abstractmethod
    def _read_attributes(self, label: str, value: Any, names: Iterable[str]) -> None:
        """Whatever any code read under one of these names may have been read from `value`."""

    def escape(self, label: str, value: object, site: Site | None) -> None:
        if is_symbolic(value):
            fixed(value)  # the function has kept it, and a later call might read it
        elif not is_inert(value) and self._is_new((id(value), site is None), value):
            self._work.append(partial(self._guard_whole, label, value, site))

    def _is_new(self, key: object, value: object = None) -> bool:
        is_new = key not in self._seen
        self._seen[key] = value
        return is_new

    def _guard(self, label: str, start: object, *getters: Getter, settled: bool = False) -> Any:
        """Gives the value that is guarded."""
        key = id(start), *[repr(x) if isinstance(x, Access) else id(x) for x in getters]
        if key not in self._seen:
            guard = self._seen[key] = ValueGuard(label, start, getters)
            (self.guards.settled if settled else self.guards.live).append(guard)
        return self._seen[key].expected

    def _observe(self, label: str, value: object, site: Site | None) -> None:
        if site is not None:
            self.observed[label].append(summary(value))
            self.sites.setdefault(label, site)

    def _use(self, label: str, value: object, site: Site | None) -> None:
        self._observe(label, value, site)
        self.escape(label, value, site)

    def _refuse(self, site: Site | None, deed: str, remedy: str = _PASS) -> None:
        if site is not None and self.refusal is None:
            self.refusal = unrepeatable(site, deed, remedy)

    def _require_pure(self, module: object, name: str, site: Site | None) -> None:
        if is_impure(module, name):
            name = name if module in (None, "builtins") else f"{str(module).lstrip('_')}.{name}"
            self._refuse(site, f"calls {name}, whose result cannot be guarded")

    def _guard_whole(self, label: str, value: Any, site: Site | None) -> None:
        kind, coverage = type(value), self.coverage
        if issubclass(kind, TensorBase):
            self._guard(label, value, checks.tensor_type, settled=value.is_mutable)
            if type(value._data) is np.ndarray and is_foreign(value._data) and not value.is_mutable:
                self.escape(label, value._data, site)  # another library may write to it
            if not is_trusted(kind):
                self._guard_instance(label, value, site)
        elif issubclass(kind, type):
            base = objects.native_base(value)
            if site not in coverage.globals["isinstance"] and not issubclass(value, BaseException):
                self._require_pure(base.__module__, base.__name__, site)
            self._guard_class(value)
        elif issubclass(kind, types.ModuleType):
            self._guard_module(label, value, site)
        elif kind is types.FunctionType:
            self._guard_function(label, value, site)
        elif kind in (types.MethodType, partial):
            self.call(label, value, (), site)
        elif kind in ProxyTypes:
            self.escape(label, value.__repr__.__self__, site)
        elif issubclass(kind, _GENERATORS):
            self._guard_generator(label, value, site)
        elif issubclass(kind, IOBase):
            is_read = bool({"read", "readline", "tell", "getvalue"} & coverage.attributes.keys())
            if site not in coverage.globals["print"]:
                is_read |= follow(value, [methodcaller("readable")]) is True
            if is_read and value not in (sys.stdout, sys.stderr):
                self._refuse(site, f"reads the file {label}")
        elif issubclass(kind, logging.Logger):
            if {"isEnabledFor", "getEffectiveLevel"} & coverage.attributes.keys():
                self._guard(f"the level of {label}", value, kind.getEffectiveLevel)
                self._guard("the disabled level", value.manager, attribute("disable"))
        elif objects.is_array_like(value):
            self._guard_opaque(label, value, site)
            self._observe_global_generators(site)
        elif trust_in(kind.__module__) is not Trust.OUTPUT:
            self._guard_native_part(label, value, site)
            self._guard_instance(label, value, site)
        elif id(follow(kind, [attribute("__iter__"), attribute("__code__")])) in coverage.trusted:
            self._use(label, attributes_of(value).get("iterable"), site)  # a progress bar's

    def _guard_function(self, label: str, function: types.FunctionType, site: Site | None) -> None:
        self._read_attributes(label, function, vars(function).keys() - {"__wrapped__"})
        if self.coverage.globals["getattr"] or self.coverage.globals["hasattr"]:
            self._guard(f"the attributes of {label}", function, vars, LENGTH)
        module = function.__globals__.get("__name__")
        if not is_trusted(function):
            self.call(label, function, (), site)
        elif trust_in(module) is Trust.PURE:
            self._require_pure(module, function.__name__, site)
            for held in [follow(cell, [CONTENTS]) for cell in function.__closure__ or ()]:
                if callable(held) or not objects.is_nnkits(type(held)):
                    self.escape(label, held, None)
        self.escape(label, vars(function).get("__wrapped__"), site)

    def _guard_module(self, label: str, module: types.ModuleType, site: Site | None) -> None:
        """Only by the names that code read, since modules lead to all other modules."""
        if self._is_new(("module", id(module)), module):
            self._read_attributes(label, module, vars(module))
            if not is_trusted(module):
                self._guard(f"the names in {label}", vars(module), LENGTH)
        is_reflected = any(name.endswith(ANY_NAME) for name in self.coverage.attributes)
        if site and module in (random, np.random) and is_reflected:
            self.escape(label, module.random, site)
        elif site and self.coverage.prefixes and not is_trusted(module):
            self.guards.live.append(checks.mapping_guard(label, partial(vars, module), ".{}"))
            for name, member in list(vars(module).items()):
                if not name.startswith("__"):
                    is_module = isinstance(member, types.ModuleType)
                    self._use(f"{label}.{name}", member, None if is_module else site)

    def _guard_class(self, kind: type) -> None:
        for base in [x for x in kind.__mro__ if self._is_new(("class", id(x)), x)]:
            settled, members = isinstance(base, StatefulType), vars(base)
            if is_trusted(base) and not settled:
                for name in self.coverage.attributes.keys() & members.keys():
                    read, function = self.coverage.attributes[name][0]
                    self._require_pure(base.__module__, name, function.site(read.line))
            elif not objects.is_immutable(base):
                self._guard(f"the members of {base.__name__}", members, LENGTH, settled=settled)
                for name, member in list(members.items()):
                    self._guard_member(base, name, member, settled)
                if not is_trusted(type(base)):
                    self._guard_class(type(base))

    def _guard_member(self, kind: type, name: str, member: Any, settled: bool) -> None:
        label, is_special = f"{kind.__name__}.{name}", name[:2] == name[-2:] == "__"
        is_data, coverage = not hasattr(type(member), "__get__"), self.coverage
        reflection = coverage.reflection(name) if is_data and not is_special else None
        if isinstance(member, types.FunctionType) and not is_trusted(member):
            is_needed = coverage.find(member.__code__, member.__globals__) is not None
        else:
            is_needed = reflection is not None or (name in coverage.names and not is_special)
        if is_needed or settled:
            self._guard(label, vars(kind), Access("item", name), settled=settled)
        if is_trusted(kind) and (not callable(member) or is_trusted(member)):
            return  # nnkit's own, and not patched
        if is_needed:
            self._use(label, member, reflection)
        if is_data or isinstance(member, staticmethod):
            for read, function in coverage.attributes.get(name, ()):
                if not read.only_writes:
                    self._use(label, member, function.site(read.line))

    def _guard_instance(self, label: str, value: Any, site: Site | None) -> None:
        kind, attributes = type(value), attributes_of(value)
        is_module, is_whole = isinstance(value, Stateful), objects.is_guarded_whole(value)
        self._guard_class(kind)
        if isinstance(value, Gradients):
            self.guards.live.append(checks.mapping_guard(label, lambda: value._entries, "[...]"))
        elif objects.is_nnkits(kind) and not is_module:
            # What is private, or in a slot, is a cache or a constant.
            for name, child in getattr(value, "__dict__", {}).items():
                if not name.startswith("_") and _is_data(child):
                    self.escape(f"{label}.{name}", self._guard_attribute(label, value, name), None)
            self.escape(label, attributes.get("__wrapped__"), site)
            return
        if self._is_new(("instance", id(value)), value):
            self._guard_namespace(label, value, attributes)
        is_exposed = site or "training" in attributes or not is_trusted(kind)  # unlike a slot
        if is_module and is_exposed and self._is_new(("vars", id(value)), value):
            self.guards.namespaces.append(vars(value))
        # Trusted code reads the attributes of its own objects, and is not seen to.
        is_unwatched = is_trusted(kind) and not is_module and kind is not types.SimpleNamespace
        for name, child in attributes.items():
            used = site if is_unwatched else site and self.coverage.reflection(name)
            if used and not is_whole:
                self._guard_attribute(label, value, name)
            if used or is_whole:
                self._use(f"{label}.{name}", child, used)

    def _guard_attribute(self, label: str, value: object, name: str) -> Any:
        return self._guard(f"{label}.{name}", value, attribute(name))

    def _guard_namespace(self, label: str, value: Any, attributes: dict[str, Any]) -> None:
        kind: Any = type(value)
        is_module, has_dict = isinstance(value, Stateful), follow(value, [vars]) is not MISSING
        if not objects.is_immutable(kind) and (attributes or has_dict):
            self._guard(f"the class of {label}", value, type, settled=is_module)
        if objects.is_guarded_whole(value) and (attributes or has_dict):
            get = vars if has_dict and not slots_of(kind) else attributes_of
            guards = self.guards.settled if is_module else self.guards.live
            guards.append(checks.mapping_guard(label, partial(get, value), ".{}"))
        elif has_dict:
            self._guard(f"the attributes of {label}", value, vars, LENGTH)
            for name in self.coverage.names & attributes.keys():  # trusted code may have read it
                self._guard_attribute(label, value, name)
        self._read_attributes(label, value, attributes)

    def _guard_native_part(self, label: str, value: Any, site: Site | None) -> None:
        """What an object holds in C, beside its attributes."""
        base = objects.native_base(type(value))
        if base in _TRANSPARENT or issubclass(base, BaseException):
            return
        if value is sys.modules:
            self._refuse(site, "looks a module up in sys.modules", "import it by name")
        elif issubclass(base, dict | list | tuple | deque | set | frozenset):
            self._guard_container(label, value, base, site)
        elif issubclass(base, np.ndarray | np.void | array.array | bytearray | memoryview):
            self._use(label, self._guard(label, value, checks.array_contents), site)
        elif issubclass(base, _VIEWS):
            self.escape(label, tuple(gc.get_referents(value)), site)
        elif base in _WRAPPERS:
            names = "fget fset __func__ __self__ func args keywords".split()
            self.escape(label, tuple(getattr(value, x) for x in names if hasattr(base, x)), site)
        elif base is type(cache(len)):
            self._guard_cache(label, value, site)
        elif issubclass(base, ContextVar | ref):
            get = methodcaller("get", None) if base is ContextVar else methodcaller("__call__")
            self._use(label, self._guard(label, value, get), site)
        elif callable(value) and hasattr(value, "__name__"):
            self._guard_builtin(label, value, site)
        elif hasattr(base, "__next__"):
            remedy = "take the item outside the function, and pass it as an argument"
            self._refuse(site, f"uses the iterator {label}", remedy)
        elif base.__hash__ in (None, object.__hash__) and base.__module__ not in _OF_CONSTANTS:
            self._guard_opaque(label, value, site)  # what hashes by value cannot change

    def _guard_container(self, label: str, value: Any, base: Any, site: Site | None) -> None:
        """By what it stores, whatever the methods of a subclass make of that."""
        items = tuple(base.__iter__(value))
        if issubclass(base, dict):
            current = (lambda: value) if type(value) is base else lambda: dict(base.items(value))
            guard, pairs = checks.mapping_guard(label, current, "[{!r}]"), tuple(current().items())
            self.escape(f"a key of {label}", items, site)
        else:
            guard, pairs = checks.items_guard(label, value), tuple(enumerate(items))
        if base is defaultdict:
            self.escape(label, self._guard_attribute(label, value, "default_factory"), site)
        if not issubclass(base, tuple | frozenset):
            self._observe(label, pairs, site)
            if self._is_new(("items", id(value)), value):
                self.guards.live.append(guard)
        for key, child in pairs:
            if not is_inert(child):
                self.escape(f"{label}[{key!r}]" if is_literal(key) else label, child, site)
            if child is np.ndarray:
                self._type_table = self._type_table or site

    def _guard_cache(self, label: str, memoized: Any, site: Site | None) -> None:
        """`functools.cache` shows its results only to the garbage collector."""
        if is_trusted(memoized.__wrapped__):
            return
        held = [x for x in gc.get_referents(memoized) if x is not vars(memoized)]
        entries = [x for x in held if type(x) is dict][-1]
        self.guards.live.append(checks.cache_guard(f"the cache of {label}", entries))
        is_bounded = memoized.cache_info().maxsize is not None  # it lists key, result and a type
        results = held[2 : 1 + 3 * len(entries) : 3] if is_bounded else entries.values()
        self.escape(f"a result of {label}", tuple(results), site)

    def _guard_builtin(self, label: str, function: Any, site: Site | None) -> None:
        owner, name = getattr(function, "__self__", None), function.__name__
        module = getattr(owner if isinstance(owner, type) else function, "__module__", None)
        if not isinstance(owner, type | types.ModuleType | None):
            self.escape(label.rpartition(".")[0] or label, owner, site)
        elif function is getattr(np.random.mtrand, name, None):
            self._observe_global_generators(site)
        elif not isinstance(function, types.MethodDescriptorType | types.WrapperDescriptorType):
            self._require_pure(module, name, site)  # those two read only their first argument

    def _guard_opaque(self, label: str, value: object, site: Site | None) -> None:
        if site is not None:
            self._observe(label, found := self._guard(label, value, checks.pickled_contents), site)
            if found is MISSING:
                name = type(value).__name__
                self._refuse(site, f"uses {label}, a {name} whose changes cannot be seen")

    def _guard_generator(self, label: str, generator: object, site: Site | None) -> None:
        """A draw from outside changes no result, unless the function looks at the state."""
        label = f"the random state of {label}"
        self._observe(label, site and follow(generator, [checks.pickled_contents]), site)
        if site and _READING_A_GENERATOR & {*self.coverage.attributes, *self.coverage.globals}:
            self._guard(label, generator, checks.pickled_contents)

    def _observe_global_generators(self, site: Site | None) -> None:
        self._guard_generator("np.random", np.random.mtrand._rand, site)
        if site and (torch := sys.modules.get("torch")):
            state = checks.array_contents(torch.get_rng_state().numpy())
            self._observe("the random state of torch", state, site)


def unrepeatable(site: Site, deed: str, remedy: str) -> CompileError:
    return CompileError(f"{site}: the function {deed}, but later calls run no Python; {remedy}")


def is_inert(value: object) -> bool:
    return value is MISSING or (is_literal(value) and not hasattr(value, "__dict__"))


def _is_data(value: object) -> bool:
    return is_literal(value) or isinstance(value, tuple | TensorBase | Stateful | np.ndarray)
