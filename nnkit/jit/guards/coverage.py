"""Code coverage of one trace: which functions ran, and which of their instructions."""

import gc
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from inspect import CO_VARARGS, CO_VARKEYWORDS
from io import IOBase
from types import CodeType, FrameType
from typing import Any, NamedTuple

from nnkit.core.modes import modes
from nnkit.core.tracing import Untraceable
from nnkit.jit.guards.objects import is_array_like
from nnkit.jit.guards.reads import Access
from nnkit.jit.guards.trust import Trust, is_installed, trust_in
from nnkit.jit.structure import is_literal

_LOOKUPS = ("__getattr__", "__getattribute__", "__getitem__", "get")
Hook = Callable[[FrameType, str, Any], Any]


class Site(NamedTuple):
    """A line of the user's own code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}"


class Function:
    """A function that ran. A frame shows its code and globals, but not its closure's cells."""

    def __init__(self, frame: FrameType, called_from: Site | None) -> None:
        self.code, self.globals, self.builtins = frame.f_code, frame.f_globals, frame.f_builtins
        self.offsets: Counter[int] = Counter()  # how often each instruction ran
        self.offset = 0  # the latest
        self.receivers: dict[int, object] = {}  # its first arguments
        self.calls: dict[int, list[tuple[Function, dict[str, object]]]] = defaultdict(list)
        self._called_from = called_from if is_installed(self.code.co_filename) else None

    def site(self, line: int) -> Site:
        return self._called_from or Site(self.code.co_filename, line)

    def note(self, frame: FrameType, event: str, argument: object) -> Hook:
        if event == "opcode":
            self.offset = frame.f_lasti
            self.offsets[self.offset] += 1
        return self.note

    def parameters_given(self, value: object, offset: int) -> set[tuple["Function", str]]:
        """Those that a call bound to `value`. None, unless it entered watched code each time."""
        found = [
            {(callee, name) for name, given in arguments.items() if given is value}
            for callee, arguments in self.calls[offset]
        ]
        return set().union(*found) if len(found) == self.offsets[offset] and all(found) else set()


class Coverage:
    """`functions` is keyed by the identities of code and globals. Trusted code is only listed."""

    def __init__(self) -> None:
        self.functions: dict[tuple[int, int], Function] = {}
        self.trusted: dict[int, CodeType] = {}
        # Libraries' attributes and items, which are cheaper to look up again than to look into.
        self.lookups: dict[tuple[int, str], tuple[object, Access, Site]] = {}
        self.plugins: dict[int, tuple[object, Site]] = {}  # whose methods nnkit called, as a rule's
        self.entropy: Site | None = None  # where trusted code asked the system for randomness
        self.may_draw: Site | None = None  # where unwatched code may have used a global generator
        self._base: FrameType | None = None

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Raises `Untraceable` if a debugger takes the hook over, since code then runs unseen."""
        previous, hook, collects = sys.gettrace(), self._enter, gc.isenabled()
        self._base = sys._getframe(2)
        self._base.f_trace_opcodes |= sys.version_info[:2] == (3, 12)  # or 3.12 reports none
        try:
            gc.disable()  # finalizers of unrelated objects would seem to be the function's calls
            sys.settrace(hook)
            yield
        finally:
            self._base = None
            if collects:
                gc.enable()
            if is_intact := sys.gettrace() is hook:
                sys.settrace(previous)
        if not is_intact:
            raise Untraceable("a debugger stopped in it")

    def instructions(self) -> dict[tuple[int, int], set[int]]:
        return {key: set(function.offsets) for key, function in self.functions.items()}

    def _enter(self, frame: FrameType, event: str, argument: object) -> Hook | None:
        code = frame.f_code
        if id(code) in self.trusted or modes.trace is None:  # as in a signal handler
            return None
        module = frame.f_globals.get("__name__")
        if trust_in(module) is Trust.NONE:
            return self._watch(frame)
        if module == "random":
            if _asks_for_entropy(frame):
                self.entropy = self.entropy or self._origin(frame)
        else:
            self.trusted[id(code)] = code
            if "random" in code.co_names and not module.startswith("nnkit"):  # type: ignore[union-attr]
                self.may_draw = self.may_draw or self._origin(frame)
        return None

    def _watch(self, frame: FrameType) -> Hook | None:
        origin = self._origin(frame)
        if origin is None or _serves_nnkit(self._frames(frame)):
            return None
        for outer in reversed(list(self._library_frames(frame))):
            receiver = _receiver(outer)
            if is_array_like(receiver):  # guarded by its contents instead
                self.may_draw = self.may_draw or origin
                return None
            if lookup := _lookup(outer):
                self.lookups[id(receiver), repr(lookup)] = receiver, lookup, origin
                return None
        key = id(frame.f_code), id(frame.f_globals)
        if key not in self.functions:
            self.functions[key] = Function(frame, origin)
        function, receiver = self.functions[key], _receiver(frame)
        function.receivers[id(receiver)] = receiver
        self._note_caller(frame, function, receiver)
        frame.f_trace = function.note
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return function.note

    def _note_caller(self, frame: FrameType, function: Function, receiver: object) -> None:
        code, outer = frame.f_code, frame.f_back or frame
        if caller := self.functions.get((id(outer.f_code), id(outer.f_globals))):
            is_variadic = code.co_flags & (CO_VARARGS | CO_VARKEYWORDS)
            names = (
                () if is_variadic else code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            )
            caller.calls[caller.offset].append(
                (function, {x: frame.f_locals.get(x) for x in names})
            )
        elif outer.f_globals.get("__name__", "").startswith("nnkit.") and hasattr(
            type(receiver), code.co_name
        ):
            self.plugins[id(receiver)] = receiver, function.site(code.co_firstlineno)

    def _frames(self, frame: FrameType | None) -> Iterator[FrameType]:
        while frame is not None and frame is not self._base:
            yield frame
            frame = frame.f_back

    def _library_frames(self, frame: FrameType) -> Iterator[FrameType]:
        for outer in self._frames(frame):
            if not is_installed(outer.f_code.co_filename):
                break
            yield outer

    def _origin(self, frame: FrameType) -> Site | None:
        """The user's line that led to this frame, or None if what it does cannot matter."""
        origin = None
        for outer in self._frames(frame):
            trust = trust_in(outer.f_globals.get("__name__"))
            if _is_aside(outer, trust):
                return None
            file = outer.f_code.co_filename
            if origin is None and trust is Trust.NONE and not is_installed(file):
                origin = Site(file, outer.f_lineno)
        return origin or Site(frame.f_code.co_filename, frame.f_lineno)


def _is_aside(frame: FrameType, trust: Trust) -> bool:
    """Whether a frame writes output or imports a module."""
    code = frame.f_code
    if trust is Trust.OUTPUT:
        return code.co_name != "__iter__"  # a progress bar runs the user's iterator
    if code.co_name in ("write", "flush"):
        stream = _receiver(frame)
        return isinstance(stream, IOBase) or stream is sys.stdout or stream is sys.stderr
    return False


def _serves_nnkit(frames: Iterator[FrameType]) -> bool:
    """Whether these are frames of Python's own library that trusted code of nnkit's has called."""
    for frame in frames:
        module = frame.f_globals.get("__name__", "")
        is_standard = module.partition(".")[0] in sys.stdlib_module_names
        if not (is_standard and is_installed(frame.f_code.co_filename)):
            return module.startswith("nnkit.") and trust_in(module) is Trust.PURE
    return False


def _receiver(frame: FrameType) -> object:
    code = frame.f_code
    if code.co_argcount:
        return frame.f_locals.get(code.co_varnames[0])
    if code.co_flags & CO_VARARGS:
        extras = frame.f_locals.get(code.co_varnames[code.co_kwonlyargcount])
        return extras[0] if type(extras) is tuple and extras else None
    return None


def _lookup(frame: FrameType) -> Access | None:
    code = frame.f_code
    if code.co_name not in _LOOKUPS or trust_in(frame.f_globals.get("__name__")) is not Trust.NONE:
        return None
    given = tuple(map(frame.f_locals.get, code.co_varnames[1 : code.co_argcount]))
    if (
        len(given) != 1 + (code.co_name == "get")
        or type(given[0]) not in (str, int)
        or not is_literal(given[-1])
    ):
        return None
    if code.co_name == "get":
        return Access("get", given) if isinstance(_receiver(frame), Mapping) else None
    return Access("item" if code.co_name == "__getitem__" else "attribute", given[0])


def _asks_for_entropy(frame: FrameType) -> bool:
    if frame.f_code is random.Random.seed.__code__:
        return frame.f_locals["a"] is None and type(_receiver(frame)) is not random.SystemRandom
    if not isinstance(_receiver(frame), random.SystemRandom):
        return False
    # `np.random.RandomState(seed)` asks too, and discards the answer.
    caller = frame.f_back
    assert caller is not None
    has_arguments = caller.f_code.co_code[caller.f_lasti + 1] > 0
    return not (has_arguments and "RandomState" in caller.f_code.co_names)
