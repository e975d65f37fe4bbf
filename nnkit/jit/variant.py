"""Traces a function for one kind of call, and finds the guards under which that trace holds."""

import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from nnkit.backends.allocation import Workspace
from nnkit.backends.devices import why_no_kernels
from nnkit.core.tracing import Untraceable
from nnkit.errors import CompileError
from nnkit.graph.primitives import Shape
from nnkit.graph.sizes import Guard, Symbols
from nnkit.interrupts import collector_paused
from nnkit.jit.guards.captures import Captures, first_change
from nnkit.jit.guards.checks import Guards
from nnkit.jit.guards.coverage import Coverage, Site
from nnkit.jit.guards.objects import replace_symbols
from nnkit.jit.program import Program, shortcut
from nnkit.jit.recording import Recording, record, run_uncompiled
from nnkit.jit.structure import ARRAY, PAIRS, SEQUENCE, STATIC, TENSOR, Call, parts


class Bound(NamedTuple):
    """A variant for one call's sizes and numbers."""

    guards: Guards
    run: Callable[[list[Any]], Any]
    plan: object  # or why there is none
    shortcut: Callable[[tuple[Any, ...]], Any] | None = None
    field_shapes: Callable[[], bool] | None = None  # whether its resizable fields still fit


class Variant:
    """One trace, for all calls of a kind whose sizes and numbers satisfy its symbols' guards."""

    @collector_paused
    def __init__(
        self,
        function: Callable[..., Any],
        call: Call,
        workspace: Workspace,
        writing: threading.Lock,
    ) -> None:
        self._function, self._program, self.guards = function, None, Guards()
        self._obstacle = why_no_kernels()
        if self._obstacle:
            return
        attempts: list[Coverage] = []
        try:
            recording, self.guards = _record_until_steady(function, call, attempts)
        except Untraceable as reason:
            self._obstacle = str(reason)
            self.guards = _captures(function, call, attempts[-1], ()).guards
            return
        self._symbols = recording.trace.symbols
        self._program = Program(recording, workspace, writing)
        self._shortcut = shortcut(call, self.guards, self._program)

    def bind(self, call: Call, numbers: Sequence[Any]) -> Bound | None:
        """None unless it serves these numbers. Its `guards` must hold."""
        if (program := self._program) is None:
            run = partial(run_uncompiled, self._function, call)
            return Bound(self.guards, run, f"not compiled, because {self._obstacle}")
        shapes = self._field_shapes()
        inputs = [*numbers, *chain(*shapes)]
        if (binding := program.plans.bind(inputs)) is None:
            return None
        constants = binding.run, program.result_for(inputs)
        given = [part[1] for part in call.positional if part[0] in (ARRAY, TENSOR)]
        return Bound(
            self.guards,
            program.runner(*constants),
            binding,
            self._shortcut and self._shortcut(*constants, *given),
            (lambda: self._field_shapes() == shapes) if shapes else None,
        )

    def _field_shapes(self) -> list[Shape]:
        return [field._data.shape for field in self._program.resizable] if self._program else []

    def failed_guard(self, numbers: Sequence[Any]) -> Guard | None:
        """The guard on sizes and numbers that keeps it from serving these."""
        inputs = [*numbers, *chain(*self._field_shapes())]
        return self._symbols.failed_guard(inputs) if self._program else None


def _record_until_steady(
    function: Callable[..., Any], call: Call, attempts: list[Coverage]
) -> tuple[Recording, Guards]:
    """Python may be skipped only if running it again would change nothing that it reads.

    The first trace may fill a cache, and so run other code than the second. Then a third decides.
    """

    def observe(is_symbolic: bool) -> _Observed:
        attempts.append(Coverage())
        return _observe(function, call, attempts[-1], is_symbolic)

    if sys.gettrace() is not None:  # a debugger sees nothing of the traces below
        attempts.append(Coverage())
        record(function, call, Symbols(), is_symbolic=False)
    try:
        earlier = observe(is_symbolic := True)
    except Exception:  # it may need real numbers, as `json` does; if not, it raises again
        is_symbolic = False
    if not is_symbolic or attempts[-1].needs_real_numbers():
        earlier = observe(is_symbolic := False)
    for is_last in (False, True):
        latest = observe(is_symbolic)
        error = latest.captures.refusal or first_change(earlier.captures, latest.captures)
        if error and (is_last or earlier.instructions == latest.instructions):
            raise error
        if not _agree(earlier.recording, latest.recording):
            raise error or CompileError(
                "the function computed something else when it was traced again, but later calls "
                "run no Python. It may treat its first call differently (do that part outside), "
                "or return a new object (return a tuple or a dict)"
            )
        if not error:
            break
        earlier = latest
    return latest.recording, latest.captures.guards


def _agree(earlier: Recording, latest: Recording) -> bool:
    """Filling a cache may have fixed sizes in the earlier one alone."""
    if earlier.signature() == latest.signature():
        return True
    return earlier.signature(is_fixed=True) == latest.signature(is_fixed=True)


class _Observed(NamedTuple):
    recording: Recording
    instructions: object
    captures: Captures


def _observe(
    function: Callable[..., Any], call: Call, coverage: Coverage, is_symbolic: bool
) -> _Observed:
    symbols = Symbols(is_whole_program=True)
    try:
        recording = coverage.measure(record, function, call, symbols, is_symbolic)
        used = [*recording.trace.modules, *recording.trace.fields.values()]
        captures = _captures(function, call, coverage, used)
        if sum(map(replace_symbols, captures.written)):  # any that it reads again are now fixed
            captures = _captures(function, call, coverage, used)
    finally:
        symbols.seal()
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
