"""Traces a function for one kind of call, and finds the guards under which that trace holds."""

import sys
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from nnkit.backends.allocation import Workspace
from nnkit.backends.devices import why_no_kernels
from nnkit.core.tracing import Untraceable
from nnkit.errors import CompileError
from nnkit.jit.guards.captures import Captures, first_change
from nnkit.jit.guards.checks import Guards
from nnkit.jit.guards.coverage import Coverage, Site
from nnkit.jit.program import Program, shortcut
from nnkit.jit.recording import Recording, record, run_uncompiled
from nnkit.jit.structure import PAIRS, SEQUENCE, STATIC, Call, parts


class Variant(NamedTuple):
    guards: Guards
    run: Callable[[list[Any]], Any]
    plan: object  # or why there is none
    shortcut: Callable[[tuple[Any, ...]], Any] | None = None


def make_variant(
    function: Callable[..., Any], call: Call, workspace: Workspace, writing: threading.Lock
) -> Variant:
    uncompiled = partial(run_uncompiled, function, call)
    if obstacle := why_no_kernels():
        return Variant(Guards(), uncompiled, f"not compiled, because {obstacle}")
    first = Coverage()
    try:
        recording, guards = _record_until_steady(function, call, first)
    except Untraceable as reason:
        guards = _captures(function, call, first, ()).guards
        return Variant(guards, uncompiled, f"not compiled, because {reason}")
    program = Program(recording, workspace, writing)
    return Variant(guards, program.run, program.plan, shortcut(call, guards, program))


def _record_until_steady(
    function: Callable[..., Any], call: Call, first: Coverage
) -> tuple[Recording, Guards]:
    """Python may be skipped only if running it again would change nothing that it reads.

    The first trace may fill a cache, and so run other code than the second. Then a third decides.
    """
    if sys.gettrace() is not None:  # a debugger sees nothing of the traces below
        record(function, call)
    earlier = _observe(function, call, first)
    for is_last in (False, True):
        latest = _observe(function, call, Coverage())
        error = latest.captures.refusal or first_change(earlier.captures, latest.captures)
        if error and (is_last or earlier.instructions == latest.instructions):
            raise error
        if earlier.recording.signature() != latest.recording.signature():
            raise error or CompileError(
                "the function computed something else when it was traced again, but later calls "
                "run no Python. It may treat its first call differently (do that part outside), "
                "or return a new object (return a tuple or a dict)"
            )
        if not error:
            break
        earlier = latest
    return latest.recording, latest.captures.guards


class _Observed(NamedTuple):
    recording: Recording
    instructions: object
    captures: Captures


def _observe(function: Callable[..., Any], call: Call, coverage: Coverage) -> _Observed:
    recording = coverage.measure(record, function, call)
    used = [*recording.trace.modules, *recording.trace.fields.values()]
    captures = _captures(function, call, coverage, used)
    if any(recording.takes_array.values()):
        captures.refuse_exact_type_tests()
    return _Observed(recording, coverage.instructions(), captures)


def _captures(
    function: Callable[..., Any], call: Call, coverage: Coverage, used: Iterable[object]
) -> Captures:
    captures = Captures(coverage)
    first = next(iter(coverage.functions.values()), None)
    site = first.site() if first else Site("<unknown>", 0)
    known = [part[1].value if part[0] == STATIC else None for part in call.positional]
    captures.call(getattr(function, "__name__", "the function"), function, known, site)
    for nested in (*(part for part in call.positional if part[0] != STATIC), call.named):
        for path, part in parts(nested, "an argument"):
            if part[0] == STATIC:
                captures.escape(path, part[1].value, site)
            elif part[0] in (SEQUENCE, PAIRS):  # its class may have attributes and methods
                captures.escape(path, part[1], None)
    captures.finish(used)
    return captures
