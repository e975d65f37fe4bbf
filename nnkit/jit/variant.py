"""Traces a function for one kind of call, and finds the guards under which that trace holds."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from nnkit.autograd.ops.creation import tensor
from nnkit.autograd.plain import PlainTensor
from nnkit.autograd.tracing import Untraceable
from nnkit.backends.cpu.large import kernels_allowed
from nnkit.backends.cpu.workspace import Workspace
from nnkit.errors import CompileError
from nnkit.jit.captures import Captures
from nnkit.jit.guards import Guards
from nnkit.jit.outline import ARRAY, KNOWN, PAIRS, SEQUENCE, Call, Outline, parts
from nnkit.jit.program import Program
from nnkit.jit.recording import Recording, record
from nnkit.jit.shortcut import shortcut


class Variant(NamedTuple):
    guards: Guards
    run: Callable[[list[Any]], Any]
    plan: object  # or why there is none
    shortcut: Callable[[tuple[Any, ...]], Any] | None = None


def make_variant(
    function: Callable[..., Any], call: Call, workspace: Workspace, writing: threading.Lock
) -> Variant:
    uncompiled = partial(_run_uncompiled, function, call)
    if not kernels_allowed():
        return Variant(
            Guards(), uncompiled, "not compiled, because NNKIT_JIT=0 or Python has no GIL"
        )
    try:
        recording = _record_twice(function, call)
    except Untraceable as reason:
        guards = _captures(function, call, None).guards
        return Variant(guards, uncompiled, f"not compiled, because {reason}")
    guards = _captures(function, call, recording).guards
    program = Program(recording, workspace, writing)
    return Variant(guards, program.run, program.plan, shortcut(call, guards, program))


def _record_twice(function: Callable[..., Any], call: Call) -> Recording:
    """A function whose Python has effects that matter does something else the second time."""
    first = record(function, call)
    between = _captures(function, call, first)
    second = record(function, call)
    for guard in between.steady:
        if culprit := guard():
            raise CompileError(
                f"the function changes {culprit}, which it also uses, but later calls run no "
                "Python; change it outside and pass it as a tensor, or keep it in a Buffer"
            )
    if first.signature() != second.signature():
        raise CompileError(
            "the function computed something else when it was traced again, but later calls run "
            "no Python. It may use np.random, a Python counter or the time (pass such values in "
            "as tensors), or return a new object (return a tuple or a dict)"
        )
    return second


def _captures(function: Callable[..., Any], call: Call, seen: Recording | None) -> Captures:
    captures = Captures()
    captures.own.adopt(function)
    known = [part[1].value if part[0] == KNOWN else None for part in call.positional]
    captures.call(type(function).__name__, function, known)
    for nested in (*(part for part in call.positional if part[0] != KNOWN), call.named):
        for path, part in parts(nested, "an argument"):
            if part[0] == KNOWN:
                captures.escape(path, part[1].value)
            elif part[0] in (SEQUENCE, PAIRS):  # its class may have attributes and methods
                captures.escape(path, part[1])
    captures.finish()
    if seen is not None:  # whatever was reached in a way that no bytecode shows
        for used in (*seen.trace.modules, *seen.trace.fields.values()):
            captures.escape(f"a {type(used).__name__}", used)
        captures.finish()
    return captures


def _run_uncompiled(function: Callable[..., Any], call: Call, leaves: list[Any]) -> Any:
    given = iter(leaves)

    def stand_in(part: Outline) -> Any:
        return PlainTensor._holding(tensor(next(given))._data) if part[0] == ARRAY else next(given)

    arguments, options = call.arguments([], stand_in)
    return function(*arguments, **options)
