"""Guards: quick tests that the Python state which a trace saw is still the same."""

import gc
import pickle
from collections.abc import Callable, Collection, Mapping, Sequence
from keyword import iskeyword
from operator import eq, is_
from types import BuiltinMethodType, MethodType
from typing import Any, TypeAlias

import numpy as np
import xxhash

from nnkit.core import edits
from nnkit.core.storage import TensorBase, type_of
from nnkit.graph.ir import digest
from nnkit.graph.primitives import Array
from nnkit.jit.guards.reads import LENGTH, Access
from nnkit.jit.structure import same
from nnkit.python_source import FunctionBuilder

Guard: TypeAlias = Callable[[], str | None]  # gives the name of what changed, or None
Getter: TypeAlias = Callable[[Any], Any]
MISSING = object()


class Guards:
    """`live` guards run on every call; `settled` ones only after a module or field was edited.

    `vars(module)` and `object.__setattr__` edit a module without saying so. To notice that, the
    values in all of their `namespaces` are compared in one go.
    """

    def __init__(self) -> None:
        self.live: list[Guard] = []
        self.settled: list[Guard] = []
        self.namespaces: list[dict[str, object]] = []
        self._vouched_for: object = None
        self._values: list[object] = []

    def changed(self) -> str | None:
        latest, values = edits.latest, gc.get_referents(*self.namespaces)
        if latest is not self._vouched_for or not _are_identical(values, self._values):
            for guard in self.settled:
                if culprit := guard():
                    return culprit
            self._vouched_for, self._values = latest, values
        for guard in self.live:
            if culprit := guard():
                return culprit
        return None

    def quick_test(self, source: FunctionBuilder) -> str:
        """An expression that may raise, and is true only if nothing has changed."""
        name, guards = source.name, source.name(self)
        tests = [f"{name(edits)}.latest is {guards}._vouched_for"]
        if self.namespaces:
            values = f"{name(gc.get_referents)}(*{name(tuple(self.namespaces))})"
            tests.append(f"{values} == {guards}._values")
        for guard in self.live:
            test = f"not {name(guard)}()"
            if isinstance(guard, ValueGuard) and (inline := guard.inline(source)):
                test = f"({inline} or {test})"
            tests.append(test)
        return " and ".join(tests)


def _are_identical(values: Collection[object], expected: Collection[object]) -> bool:
    return len(values) == len(expected) and all(map(is_, values, expected))


def follow(start: Any, getters: Sequence[Getter]) -> Any:
    try:
        for get in getters:
            start = get(start)
    except Exception:  # a lookup in a user's object may raise anything
        return MISSING
    return start


class ValueGuard:
    """Holds while the getters, applied to `start` in turn, give the same value."""

    def __init__(self, label: str, start: object, getters: Sequence[Getter]) -> None:
        self.label, self.start, self.getters = label, start, getters
        self.expected = follow(start, getters)

    def __call__(self) -> str | None:
        return None if same(follow(self.start, self.getters), self.expected) else self.label

    def inline(self, source: FunctionBuilder) -> str | None:
        """An expression that is true only if the guard holds, where one can save the call."""
        # Each lookup makes a new method, and each count a new integer.
        is_method = isinstance(self.expected, MethodType | BuiltinMethodType)
        by_value = is_method or self.getters[-1] == LENGTH
        is_lasting = by_value or follow(self.start, self.getters) is self.expected
        if self.expected is MISSING or not is_lasting:
            return None
        found = source.name(self.start)
        for get in self.getters:
            kind, key = (get.kind, get.key) if isinstance(get, Access) else ("call", "")
            if kind == "attribute" and key.isascii() and key.isidentifier() and not iskeyword(key):
                found = f"{found}.{key}"
            elif kind == "item":
                found = f"{found}[{source.name(key)}]"
            else:
                found = f"{source.name(len if kind == 'length' else get)}({found})"
        return f"{found} {'==' if by_value else 'is'} {source.name(self.expected)}"


def items_guard(label: str, items: Collection[object]) -> Guard:
    expected = tuple(items)
    return lambda: None if _are_identical(items, expected) or same((*items,), expected) else label


def mapping_guard(label: str, current: Callable[[], Mapping[Any, object]], entry: str) -> Guard:
    """`entry` spells one entry, with {} for its key."""
    expected = dict(current().items())
    keys, values = tuple(expected), list(expected.values())
    are_equal = eq if set(map(type, keys)) == {str} else _are_identical  # `eq` is one C call

    def guard() -> str | None:
        found = current()
        if not (are_equal(tuple(found), keys) or same(tuple(found), keys)):
            return label
        if not all(map(is_, found.values(), values)):
            for (key, value), now in zip(expected.items(), found.values(), strict=False):
                if not same(now, value):
                    return label + entry.format(key)
        return None

    return guard


def cache_guard(label: str, entries: dict[object, object]) -> Guard:
    """Holds while a memoized function keeps the results that it has now. It may gain others."""
    keys, values = list(entries), list(entries.values())
    return lambda: None if all(map(is_, map(entries.get, keys), values)) else label


def array_contents(array: Array) -> tuple[object, ...]:
    """NumPy computes on a captured array during the trace, so its contents are part of the plan."""
    values = np.asarray(array)
    contents = tuple(values.flat) if values.dtype.hasobject else digest(values)
    return values.shape, values.dtype, contents


def pickled_contents(value: object) -> int:
    """All that can be known of an object whose state lies in C."""
    return xxhash.xxh3_128_intdigest(pickle.dumps(value))


def tensor_type(x: TensorBase) -> tuple[object, ...]:
    return *type_of(x._data), x._tracked, getattr(x, "resets", 0)
