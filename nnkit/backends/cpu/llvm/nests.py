"""What a generated loop nest is written in. Running its text once emits its instructions.

Numba then sees a single intrinsic, and has no bytecode to analyse and no types to infer. That
takes most of the time out of compiling a kernel.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from nnkit.backends.cpu.llvm import memory, ufuncs
from nnkit.backends.cpu.llvm.vectors import INDEX, Builder, Value, Vector, least, rolled_loop
from nnkit.backends.cpu.target import LANES
from nnkit.graph.dtypes import NAMES


class Integer:
    """A size, a position or an address, which is known only when the kernel runs."""

    def __init__(self, builder: Builder, value: Value) -> None:
        self.builder, self.value = builder, value

    def _with(self, instruction: str, other: Integer | int) -> Integer:
        return Integer(self.builder, getattr(self.builder, instruction)(self.value, _raw(other)))

    def __add__(self, other: Integer | int) -> Integer:
        return self._with("add", other)

    def __sub__(self, other: Integer | int) -> Integer:
        return self._with("sub", other)

    def __mul__(self, other: Integer | int) -> Integer:
        return self._with("mul", other)

    def __and__(self, other: Integer | int) -> Integer:
        return self._with("and_", other)


class Total:
    """Vector that keep their value from one turn of a loop to the next."""

    def __init__(self, start: Vector) -> None:
        self._start, self._cell = start, cgutils.alloca_once_value(start.builder, start.value)

    @property
    def value(self) -> Vector:
        return self._start.holding(self._start.builder.load(self._cell))

    @value.setter
    def value(self, lanes: Vector) -> None:
        lanes.builder.store(lanes.value, self._cell)


def _raw(argument: Any) -> Any:
    if type(argument) is int:
        return INDEX(argument)
    return argument.value if isinstance(argument, Integer) else argument


def _loop(builder: Builder, start: Any, stop: Any, step: int = 1) -> Iterator[Integer]:
    start, stop = _raw(start), _raw(stop)
    with (
        builder.if_then(builder.icmp_signed("<", start, stop)),
        rolled_loop(builder, start, stop, INDEX(step)) as index,
    ):
        yield Integer(builder, index)


def _stretches(builder: Builder, start: Any, stop: Integer) -> Iterator[tuple[Integer, Integer]]:
    """Whole vectors, then the rest: the count is fixed in each, so its mask is made once."""
    whole = stop & -LANES
    for rest in _loop(builder, 0, 2):
        is_rest = builder.trunc(rest.value, ir.IntType(1))
        pairs = (whole, start), (stop, whole), (stop - whole, LANES)
        first, end, count = (builder.select(is_rest, _raw(x), _raw(y)) for x, y in pairs)
        for index in _loop(builder, first, end, LANES):
            yield index, Integer(builder, count)


def _whole_then_rest(builder: Builder, start: Any, stop: Integer) -> Iterator[tuple[Integer, Any]]:
    """The same, with the body emitted twice: once with no mask at all."""
    whole = stop & -LANES
    for index in _loop(builder, start, whole, LANES):
        yield index, LANES
    with builder.if_then(builder.icmp_signed("<", whole.value, stop.value)):
        yield whole, stop - whole


_EMITTERS: dict[str, Callable[..., Any]] = {
    **ufuncs.BY_NAME,
    **{name.removeprefix("emit_"): x for name, x in vars(memory).items() if "emit_" in name},
    "least": least,
}


@cache
def _wants_builder(emit: Callable[..., Any]) -> bool:
    return "builder" in inspect.signature(emit).parameters


def _call(builder: Builder, emit: Callable[..., Any], *arguments: Any) -> Any:
    result = emit(*[builder] * _wants_builder(emit), *map(_raw, arguments))
    return Integer(builder, result) if isinstance(result, ir.Value) else result


def emit_loops(source: str, builder: Builder, *arguments: Value) -> None:
    """`source` defines `loops(args, arrays, first, last)`."""
    namespace: dict[str, Any] = {
        **{name: name for name in NAMES},
        **{name: partial(_call, builder, emit) for name, emit in _EMITTERS.items()},
        "loop": partial(_loop, builder),
        "vectors": partial(_stretches, builder),
        "vectors_twice": partial(_whole_then_rest, builder),
        "Total": Total,
    }
    exec(source, namespace)  # made of nnkit's own names and numbers; no user text reaches it
    namespace["loops"](*(Integer(builder, argument) for argument in arguments))
