"""A hash of what a function or module computes with, which is the same in every process.

It covers the user's own code, and the values that this reads. A library's code is known by name.
"""

import dis
import inspect
from argparse import Namespace
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import partial
from operator import attrgetter
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import xxhash

from nnkit.autograd.tensor import Tensor
from nnkit.errors import Error
from nnkit.fields.stateful import Stateful
from nnkit.jit.guards import follow
from nnkit.jit.ownership import Ownership
from nnkit.jit.reads import Access, reads_of
from nnkit.jit.values import is_plain
from nnkit.train.identity import MODES, of_array

_OWN = Ownership()


def fingerprint(*values: object, given: object = None) -> str:
    """Fields are left out, since training changes them, and so is `given`."""
    digest, waiting = xxhash.xxh3_64(), list(values)
    seen = {_key(given): (0, given)}  # keeps each alive, so that no id is reused
    while waiting:
        value = waiting.pop()
        if is_plain(value):
            digest.update(f"{value!a},".encode())
        elif type(value) is not tuple and _key(value) in seen:
            waiting.append(seen[_key(value)][0])
        else:
            if type(value) is not tuple:  # whether equal tuples are one object is chance
                seen[_key(value)] = len(seen), value
            waiting += [type(value).__name__, *_parts(value)]
    return digest.hexdigest()


def _key(value: object) -> object:
    """Each look-up of a method makes a new one, and a method may call itself."""
    return (id(value.__func__), id(value.__self__)) if isinstance(value, MethodType) else id(value)


def _parts(value: Any) -> Iterator[object]:
    if isinstance(value, Stateful):
        yield from _module_parts(value)
    elif isinstance(value, np.ndarray | Tensor):
        with suppress(Error):  # a traced tensor that was logged has no values
            yield None if getattr(value, "is_mutable", False) else of_array(value)
    elif hasattr(type(value), "to_numpy"):  # pandas
        yield value.to_numpy()
    elif isinstance(value, MethodType):
        yield from _call_parts(value.__func__, value.__self__)
    elif isinstance(value, partial):
        yield from [*_call_parts(value.func, *value.args), *value.args, value.keywords]
    elif isinstance(value, FunctionType):
        yield from _call_parts(value)
    elif isinstance(value, CodeType):  # without its line numbers and docstring
        yield [(x.opname, x.argval) for x in dis.get_instructions(value) if x.opname != "NOP"]
    elif isinstance(value, BuiltinMethodType | type | np.ufunc):
        owner = getattr(value, "__self__", None)
        yield value.__name__, owner if isinstance(owner, np.ndarray) else None
    elif isinstance(value, Set):
        yield sorted(map(ascii, filter(is_plain, value)))
    elif isinstance(value, Mapping | list | tuple):
        yield from value.items() if isinstance(value, Mapping) else value
    elif is_dataclass(value):
        yield from ((x.name, getattr(value, x.name, None)) for x in fields(value))
    elif type(value) in _OWN or isinstance(value, Namespace | SimpleNamespace):
        yield value.__call__ if callable(value) else getattr(value, "__dict__", None)
    else:
        yield inspect.getattr_static(value, "__wrapped__", None)


def _module_parts(module: Stateful) -> Iterator[object]:
    for name, value in vars(module).items():
        if not (name.startswith("_") or name in MODES or name in module._scalars()):
            yield name, value
    for kind in type(module).__mro__:
        if kind in _OWN and "forward" in vars(kind):
            yield from _call_parts(vars(kind)["forward"], module)


def _call_parts(function: Any, *arguments: object) -> Iterator[object]:
    """Of a function that is called with these first arguments."""
    if not isinstance(function, FunctionType):
        yield function
        return
    if function not in _OWN:
        yield function.__qualname__, getattr(function, "__wrapped__", None), arguments
        return
    code = function.__code__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    known = {name: follow(cell, [attrgetter("cell_contents")]) for name, cell in cells}
    yield code, function.__defaults__, function.__kwdefaults__
    known |= zip(code.co_varnames[: code.co_argcount], arguments, strict=False)
    scopes: dict[str, Mapping[str, object]] = {"local": known, "global": function.__globals__}
    for name, scope, chain in reads_of(code)[0]:
        if name in scopes.get(scope, ()):
            yield _reached(scopes[scope][name], chain)


def _reached(value: object, chain: tuple[Access, ...]) -> object:
    """Such as `options.alpha`, without the other options. A module's state is not entered."""
    for _, get in chain:
        found = follow(value, [get])
        if isinstance(value, Stateful):
            return value, found if isinstance(found, MethodType) else None
        value = found
    return value
