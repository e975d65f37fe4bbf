"""Guards: quick tests that the Python state which a trace saw is still the same."""

from collections.abc import Callable, Collection, Mapping, Sequence
from operator import is_
from types import MethodType
from typing import Any, TypeAlias

import numpy as np

from nnkit.autograd import edits
from nnkit.autograd.base import TensorBase
from nnkit.backends.cpu.source import Source
from nnkit.graph.nodes import digest
from nnkit.graph.primitives import Array
from nnkit.jit.values import same

Guard: TypeAlias = Callable[[], str | None]  # gives the name of what changed, or None
Getter: TypeAlias = Callable[[Any], Any]
MISSING = object()


class Guards:
    """`live` guards run on every call; `settled` ones only after a module or field was edited."""

    def __init__(self) -> None:
        self.live: list[Guard] = []
        self.settled: list[Guard] = []
        self._vouched_for = edits.latest

    def changed(self) -> str | None:
        latest = edits.latest
        if latest is not self._vouched_for:
            for guard in self.settled:
                if culprit := guard():
                    return culprit
            self._vouched_for = latest
        for guard in self.live:
            if culprit := guard():
                return culprit
        return None

    def quick_test(self, source: Source) -> str:
        """An expression that may raise, and is true only if nothing has changed."""
        tests = [f"{source.name(edits)}.latest is {source.name(self)}._vouched_for"]
        for guard in self.live:
            test = f"not {source.name(guard)}()"
            if isinstance(guard, ValueGuard) and not isinstance(guard.expected, tuple | MethodType):
                found = source.name(guard.start)
                for get in guard.getters:
                    found = f"{source.name(get)}({found})"
                test = f"({found} is {source.name(guard.expected)} or {test})"
            tests.append(test)
        return " and ".join(tests)


def follow(start: Any, getters: Sequence[Getter]) -> Any:
    try:
        for get in getters:
            start = get(start)
    except Exception:  # a user's property may raise anything, on a path that the trace never took
        return MISSING
    return start


class ValueGuard:
    """Holds while the getters, applied to `start` in turn, give the same value."""

    def __init__(self, label: str, start: object, getters: Sequence[Getter]) -> None:
        self.label, self.start, self.getters = label, start, getters
        self.expected = follow(start, getters)

    def __call__(self) -> str | None:
        return None if same(follow(self.start, self.getters), self.expected) else self.label


def items_guard(label: str, items: Collection[object]) -> Guard:
    expected = tuple(items)

    def guard() -> str | None:
        if len(items) == len(expected) and all(map(is_, items, expected)):
            return None
        return None if same(tuple(items), expected) else label

    return guard


def mapping_guard(label: str, current: Callable[[], Mapping[Any, object]], entry: str) -> Guard:
    """`entry` spells one entry, with {} for its key."""
    expected = dict(current())
    keys, values = list(expected), list(expected.values())

    def guard() -> str | None:
        found = current()
        if list(found) != keys:
            return label
        if not all(map(is_, found.values(), values)):
            for key, value in expected.items():
                if not same(found[key], value):
                    return label + entry.format(key)
        return None

    return guard


def array_guard(label: str, array: Array) -> Guard:
    """NumPy computes on a captured array during the trace, so its contents are part of the plan."""

    def describe(values: Array) -> tuple[object, ...]:
        contents = tuple(values.flat) if values.dtype.hasobject else digest(values)
        return values.shape, values.dtype, contents

    return ValueGuard(label, array, [np.asarray, describe])


def generator_guard(label: str, generator: Any) -> Guard:
    """Holds while nothing is drawn from a generator of Python's or NumPy's."""

    def state(generator: Any) -> str:
        read = getattr(generator, "getstate", None) or getattr(generator, "get_state", None)
        return repr(read() if read else generator.bit_generator.state)

    return ValueGuard(f"the random state of {label}", generator, [state])


def tensor_guard(label: str, tensor: TensorBase) -> Guard:
    def describe(x: TensorBase) -> tuple[object, ...]:
        return x.dtype, x.device, x.is_empty, x._tracked, getattr(x, "resets", 0)

    return ValueGuard(label, tensor, [describe])
