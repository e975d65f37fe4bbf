"""Escape analysis: follows what a trace's code read from outside, and guards it or refuses.

A read such as `config.alpha` is guarded as just that, also through a local variable or a helper's
parameter. A value that is used in any other way has escaped, and is guarded whole.
"""

import gc
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from importlib.util import resolve_name
from inspect import getattr_static
from operator import methodcaller
from types import FunctionType, MethodType
from typing import Any

from nnkit.core.storage import TensorBase
from nnkit.errors import CompileError
from nnkit.fields.state import State
from nnkit.fields.stateful import Stateful
from nnkit.jit.guards.checks import MISSING, follow
from nnkit.jit.guards.coverage import Coverage, Function, Site
from nnkit.jit.guards.escapes import Escapes, is_inert, unrepeatable
from nnkit.jit.guards.objects import (
    is_guarded_whole,
    is_log,
    is_watched_class,
    runs_python,
)
from nnkit.jit.guards.reads import CONTENTS, Access, Read, attribute
from nnkit.jit.guards.trust import is_trusted
from nnkit.jit.structure import same

_DRAW = "draw with nn.random in place of np.random or random, or pass the draw as a tensor argument"
_CHANGE = "change it outside and pass it as a tensor, or keep it in a Buffer"


class Captures(Escapes):
    """Give `call` and `escape` the roots, then `finish`."""

    def __init__(self, coverage: Coverage) -> None:
        super().__init__(coverage)
        self.written: list[object] = []  # the logs, and the objects that code has assigned to
        for function in coverage.functions.values():
            self._read_globals(function)
        for owner, access, site in coverage.lookups.values():
            label = access.spelled(f"a {type(owner).__name__}")
            if same(follow(owner, [access]), follow(owner, [access])):
                self._use(label, self._guard(label, owner, access), site)
            else:
                self._guard_opaque(label, owner, site)
                self._observe_global_generators(site)
        self._refuse(coverage.entropy, "asks the system for a random seed", _DRAW)
        self._observe_global_generators(coverage.may_draw)

    def finish(self, used: Iterable[object]) -> None:
        """Adds what only trusted code held: the modules and fields in `used`, and its callbacks."""
        self._drain()
        for value in used:
            self.escape(f"a {type(value).__name__}", value, None)
        for plugin, site in self.coverage.plugins.values():
            if not isinstance(plugin, Stateful):
                self._receive(f"a {type(plugin).__name__}", plugin, site)
        self._drain()
        codes = [x.code for x in self.coverage.functions.values() if x not in self._seen]
        inner = {id(y) for x in self.coverage.functions.values() for y in x.code.co_consts}
        if not self.refusal and (lost := [code for code in codes if id(code) not in inner]):
            for holder in gc.get_referrers(*lost):
                if isinstance(holder, FunctionType):
                    self.call(holder.__name__, holder, (), None)
            self._drain()
        self.guards.changed()  # vouches for the state as it is now

    def refuse_exact_type_tests(self) -> None:
        """An array's proxy passes `isinstance`, but nothing can make `type` give `np.ndarray`."""
        for function in self.coverage.functions.values():
            if any(x.name == "type" and x.scope == "global" for x in function.reads):
                sites = {function.site(x.line) for x in function.reads if x.name == "ndarray"}
                harmless = {None, *self.coverage.globals["isinstance"]}
                for site in {*sites, self._type_table} - harmless:
                    self.refusal = CompileError(
                        f"{site}: type(x) is never np.ndarray inside a compiled function; "
                        "write isinstance(x, np.ndarray)"
                    )

    def _drain(self) -> None:
        while self._work:
            self._work.popleft()()

    def call(self, label: str, function: Any, bound: Sequence[object], site: Site | None) -> None:
        if isinstance(function, MethodType):
            self.call(label, function.__func__, [function.__self__, *bound], site)
        elif type(function) is partial:
            self.call(label, function.func, [*function.args, *bound], site)
            self.escape(label, function.keywords, site)
        elif isinstance(function, FunctionType) and not is_trusted(function):
            if ran := self.coverage.find(function.__code__, function.__globals__):
                self._read_closure(ran, function)
                self._bind_arguments(ran, bound)
        elif callable(wrapped := getattr_static(function, "__wrapped__", None)):
            self.call(label, wrapped, bound, site)  # a decorator passes its arguments on
            self.escape(label, function, site)
        else:
            self.escape(label, (function, *bound), site)

    def _read_globals(self, function: Function) -> None:
        for read in function.reads:
            if read.scope == "import":
                name = resolve_name(read.name, function.globals.get("__package__"))
                self._read(read._replace(name=name), function, sys.modules, Access("item", name))
            elif read.scope == "global":
                home = function.globals if read.name in function.globals else function.builtins
                self._read(read, function, home, Access("item", read.name))
        names = {x.name for x in function.reads if x.scope == "global"}
        if builtins := names.difference(function.globals):
            hidden = methodcaller("isdisjoint", tuple(builtins))
            self._guard("a global that hides a built-in", function.globals.keys(), hidden)

    def _read_closure(self, ran: Function, function: FunctionType) -> None:
        self._seen[ran] = ran
        self._guard(f"the code of {function.__name__}", function, attribute("__code__"))
        code, label = ran.code, f"a default of {function.__name__}"
        if defaults := function.__defaults__:
            self._guard(label, function, attribute("__defaults__"))
            for name, value in zip(code.co_varnames[: code.co_argcount][::-1], defaults[::-1]):  # noqa: B905
                self._bind(ran, name, value)
        for name in function.__kwdefaults__ or ():
            getters = attribute("__kwdefaults__"), Access("item", name)
            self._bind(ran, name, self._guard(label, function, *getters))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._bind(ran, name, cell, CONTENTS)

    def _bind_arguments(self, function: Function, arguments: Sequence[object]) -> None:
        code = function.code
        for name, value in zip(code.co_varnames[: code.co_argcount], arguments, strict=False):
            self._bind(function, name, value)
        for value in arguments[code.co_argcount :]:
            self.escape(f"an argument of {code.co_name}", value, function.site())

    def _bind(self, function: Function, name: str, start: object, *first: Access) -> None:
        """Notes that a variable may hold this value, wherever it or an inner function reads it."""
        code, reads = function.code, [x for x in function.reads if x[:2] == ("local", name)]
        if is_inert(start) or not self._is_new((function, name, id(start)), start):
            return
        if {"locals", "vars", "eval", "exec"} & set(code.co_names):
            reads.append(Read("local", name, code.co_firstlineno))
        if "super" in code.co_names and name in code.co_varnames[:1]:
            self._receive(name, start, function.site())
        self._work += [partial(self._read, read, function, start, *first) for read in reads]
        for inner in [self.coverage.find(x, function.globals) for x in code.co_consts]:
            if inner and name in inner.code.co_freevars:
                self._bind(inner, name, start, *first)

    def _receive(self, label: str, value: object, site: Site) -> None:
        """Notes that methods of `value` ran. If all were watched, it has not escaped."""
        if not is_watched_class(type(value)):
            self.escape(label, value, site)
        elif self._is_new(("receiver", id(value)), value):
            self._guard(f"the class of {label}", value, type)
            self.escape(type(value).__name__, type(value), site)
            for function in self.coverage.functions.values():
                if id(value) in function.receivers:
                    self._bind_arguments(function, [value])

    def _read_attributes(self, label: str, value: Any, names: Iterable[str]) -> None:
        for name in list(names):
            for read, function in self.coverage.attributes.get(name, ()):
                self._read(read._replace(name=f"{label}.{name}"), function, value, attribute(name))

    def _read(self, read: Read, function: Function, start: object, *first: Access) -> None:
        """Guards as much of a chain as runs no Python, and follows the value at its end."""
        label, site, chain = read.name, function.site(read.line), list(read.chain)
        getters, value, in_module = list(first), follow(start, first), _is_module(start)
        is_used = in_module or not read.only_writes
        while chain and value is not MISSING:
            if _is_module(value) or isinstance(value, TensorBase):
                break  # guarded whole, at no cost per call
            if not in_module and is_log(value, chain):
                self.written.append(value)
                return
            if chain[0].kind == "any item" or runs_python(value, chain[0]):
                break
            found = follow(value, chain[:1])
            if not same(found, follow(value, chain[:1])):  # made anew each time, from `value`
                break
            label, value = chain[0].spelled(label), found
            getters.append(chain.pop(0))
        if not is_used and not chain:
            self.written.append(value)
            return
        if getters and not (read.scope == "attribute" and is_guarded_whole(start)):
            self._guard(label, start, *getters)
        self._observe(label, value, site)
        is_followed = not (chain or in_module or callable(value))
        if chain and chain[0].kind != "any item":
            if (id(value), repr(chain[0])) not in self.coverage.lookups:
                self._receive(label, value, site)
        elif isinstance(value, MethodType) and not is_trusted(value.__func__):
            self.call(label, value, (), site)
        elif is_followed and (aliases := function.aliases(read, value)):
            for holder, name in aliases:
                self._bind(holder, name, value)
        else:
            self.escape(label, value, site)


def _is_module(value: object) -> bool:
    return isinstance(value, Stateful) and not isinstance(value, State)


def first_change(before: Captures, after: Captures) -> CompileError | None:
    """The error for state that the function both reads and changes."""
    changed = [x for x, values in after.observed.items() if values != before.observed.get(x)]
    for label in sorted(changed, key=lambda x: x not in before.observed):
        if label.startswith("the random state"):
            return unrepeatable(after.sites[label], f"changes {label}", _DRAW)
        return unrepeatable(after.sites[label], f"changes {label}, which it also uses", _CHANGE)
    return None
