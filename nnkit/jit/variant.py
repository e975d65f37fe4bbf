"""Traces a function for one outline of arguments, and finds the guards under which that holds."""

import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from nnkit.autograd.ops.creation import tensor
from nnkit.autograd.plain import PlainTensor
from nnkit.autograd.tracing import LeftCpu
from nnkit.backends.cpu.workspace import Workspace
from nnkit.errors import CompileError
from nnkit.jit.captures import Captures
from nnkit.jit.guards import Guards
from nnkit.jit.outline import ARRAY, KNOWN, Outline, join, parts
from nnkit.jit.program import Program
from nnkit.jit.recording import Recording, record


class Variant(NamedTuple):
    guards: Guards
    run: Callable[[list[Any]], Any]
    explain: Callable[[], str]


def make_variant(
    function: Callable[..., Any], outline: Outline, workspace: Workspace, writing: threading.Lock
) -> Variant:
    uncompiled = partial(_run_uncompiled, function, outline)
    if os.environ.get("NNKIT_JIT") == "0":
        return Variant(Guards(), uncompiled, lambda: "not compiled, because NNKIT_JIT=0")
    try:
        first = record(function, outline)
        between = _captures(function, outline, first)
        second = record(function, outline)
    except LeftCpu:
        guards = _captures(function, outline, None).guards
        return Variant(guards, uncompiled, lambda: "not compiled, because it uses a GPU")

    for guard in between.of_modules:
        if culprit := guard():
            raise CompileError(
                f"{culprit} changes inside a compiled function, but later calls run no Python; "
                "change it outside, or keep the value in a Buffer and assign() to that"
            )
    if first.signature() != second.signature():
        raise CompileError(
            "the function computed something else when it was traced again, but later calls run "
            "no Python. It may use np.random, a Python counter or the time; pass such values in "
            "as tensors"
        )
    program = Program(second, workspace, writing)
    return Variant(_captures(function, outline, second).guards, program, partial(str, program.plan))


def _captures(function: Callable[..., Any], outline: Outline, seen: Recording | None) -> Captures:
    captures = Captures()
    captures.adopt(function)
    positional, named = outline[2]
    captures.call(
        type(function).__name__,
        function,
        [x[1].value if x[0] == KNOWN else None for x in positional[2]],
    )
    for nested in (*(x for x in positional[2] if x[0] != KNOWN), named):
        for path, part in parts(nested, "an argument"):
            if part[0] == KNOWN:
                captures.escape(path, part[1].value)
    captures.finish()
    if seen is not None:  # whatever was reached in a way that no bytecode shows
        for used in (*seen.trace.modules, *seen.trace.fields.values()):
            captures.escape(f"a {type(used).__name__}", used)
        captures.finish()
    return captures


def _run_uncompiled(function: Callable[..., Any], outline: Outline, leaves: list[Any]) -> Any:
    given = iter(leaves)

    def stand_in(part: Outline) -> Any:
        return PlainTensor(tensor(next(given))._data) if part[0] == ARRAY else next(given)

    arguments, options = join(outline, [], stand_in)
    return function(*arguments, **options)
