"""Code coverage of one trace: which functions ran, and which of their instructions."""

import random
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from inspect import CO_VARARGS, CO_VARKEYWORDS
from io import IOBase
from itertools import takewhile
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple, TypeVar

from nnkit.core.modes import modes
from nnkit.core.storage import TensorBase
from nnkit.core.tracing import Untraceable
from nnkit.graph.sizes import symbols_in
from nnkit.interrupts import collector_paused
from nnkit.jit.guards.checks import follow
from nnkit.jit.guards.objects import is_array_like
from nnkit.jit.guards.reads import ANY_NAME, Access, Read, reads_of
from nnkit.jit.guards.trust import Trust, is_installed, is_trusted, trust_in
from nnkit.jit.structure import attributes_of, is_literal

T = TypeVar("T")
_LOOKUPS = ("__getattr__", "__getattribute__", "__getitem__", "get")
_PROTOCOLS = {"__array__", "__index__", "__float__", "bit_length"}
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
        self._naming = {
            at: x.named_by
            for ats, x in reads_of(self.code, id(self.code))
            for at in ats
            if x.named_by
        }
        self._inspecting = _inspections(self.code)
        self.inspects_symbols = False
        self._names: dict[str, list[Any]] = defaultdict(list)  # what those variables held
        self._called_from = called_from if is_installed(self.code.co_filename) else None

    def site(self, line: int = 0) -> Site:
        return self._called_from or Site(self.code.co_filename, line or self.code.co_firstlineno)

    def note(self, frame: FrameType, event: str, argument: object) -> Hook:
        if event == "opcode":
            self.offset = frame.f_lasti
            self.offsets[self.offset] += 1
            if variable := self._naming.get(self.offset):
                self._names[variable].append(frame.f_locals.get(variable))
            if names := self._inspecting.get(self.offset):
                given = [frame.f_locals.get(name) for name in names]
                held = [attributes_of(x) for x in given if not isinstance(x, TensorBase)]
                self.inspects_symbols |= bool(
                    names & {"shape", "size"} or symbols_in([given, held])
                )
        return self.note

    @cached_property
    def reads(self) -> list[Read]:
        """Those of the instructions that ran, with the names that `getattr(x, name)` was given."""
        found = []
        for offsets, read in reads_of(self.code, id(self.code)):
            names = self._names[read.named_by]
            if not self.offsets or not offsets.isdisjoint(self.offsets):
                is_known = set(map(type, names)) == {str}
                found += [Read("attribute", x, read.line) for x in {*names}] if is_known else [read]
        return found

    def aliases(self, read: Read, value: object) -> set[tuple["Function", str]]:
        """The variables that alone take a read's value. A call must always enter watched code."""
        if not isinstance(at := read.goes_to, int):
            return {(self, at)} if at else set()
        found = [{(to, x) for x in given if given[x] is value} for to, given in self.calls[at]]
        return set().union(*found) if len(found) == self.offsets[at] and all(found) else set()


def _inspections(code: CodeType) -> dict[int, set[str]]:
    """Where code may ask what an object really is; and the names that are read on that line."""
    reads = reads_of(code, id(code))
    asks = {
        "type",
        "dump",
        "dumps",
        *(["hasattr"] if _PROTOCOLS & {x for x in code.co_consts if type(x) is str} else ()),
    }
    return {
        at: {x.name for _, x in reads if x.line == read.line}
        for offsets, read in reads
        if read.name in asks and read.scope != "local"
        for at in offsets
    }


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
        # All reads by name, once the trace has ended. `names` adds those of trusted code.
        self.attributes: dict[str, list[tuple[Read, Function]]] = defaultdict(list)
        self.globals: dict[str, set[Site]] = defaultdict(set)
        self.prefixes: dict[str, Site] = {}  # of the names that code computes
        self.names: set[str] = set()

    @collector_paused  # finalizers of unrelated objects would seem to be the function's calls
    def measure(self, function: Callable[..., T], *args: object) -> T:
        """Raises `Untraceable` if a debugger takes the hook over, since code then runs unseen."""
        previous, hook = sys.gettrace(), self._enter
        self._base = sys._getframe()
        self._base.f_trace_opcodes |= sys.version_info[:2] == (3, 12)  # or 3.12 reports none
        try:
            sys.settrace(hook)
            result = function(*args)
        finally:
            self._base = None
            if is_intact := sys.gettrace() is hook:
                sys.settrace(previous)
            self._index_reads()
        if not is_intact:
            raise Untraceable("a debugger stopped in it")
        return result

    def _index_reads(self) -> None:
        for function, read in [(x, read) for x in self.functions.values() for read in x.reads]:
            if read.scope == "global":
                self.globals[read.name].add(function.site(read.line))
            elif read.scope == "attribute":
                self.attributes[read.name].append((read, function))
            if read.name.endswith(ANY_NAME) and read.scope == "attribute":
                owner = follow(function.globals, read.chain)
                if not (isinstance(owner, ModuleType) and is_trusted(owner)):
                    self.prefixes.setdefault(read.name[:-1], function.site(read.line))
        self.names.update(self.attributes, *[code.co_names for code in self.trusted.values()])

    def needs_real_numbers(self) -> bool:
        """A symbol passes `isinstance`, but cannot deceive `type`, `hasattr` or `json`."""
        return any(function.inspects_symbols for function in self.functions.values())

    def reflection(self, name: str) -> Site | None:
        """Where code may look `name` up, having computed it."""
        return next((site for x, site in self.prefixes.items() if name.startswith(x)), None)

    def find(self, code: object, namespace: object) -> Function | None:
        return self.functions.get((id(code), id(namespace)))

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
        if (origin := self._origin(frame)) is None or _serves_nnkit(self._frames(frame)):
            return None
        installed = takewhile(lambda x: is_installed(x.f_code.co_filename), self._frames(frame))
        for outer in reversed(list(installed)):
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
        is_method = hasattr(type(receiver), code.co_name)
        if caller := self.find(outer.f_code, outer.f_globals):
            count = code.co_argcount + code.co_kwonlyargcount
            names = (
                () if code.co_flags & (CO_VARARGS | CO_VARKEYWORDS) else code.co_varnames[:count]
            )
            given = {name: frame.f_locals.get(name) for name in names}
            caller.calls[caller.offset].append((function, given))
        elif is_method and outer.f_globals.get("__name__", "").startswith("nnkit."):
            self.plugins[id(receiver)] = receiver, function.site()

    def _frames(self, frame: FrameType | None) -> Iterator[FrameType]:
        while frame is not None and frame is not self._base:
            yield frame
            frame = frame.f_back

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
    name = frame.f_code.co_name
    if trust is Trust.OUTPUT:
        return name != "__iter__"  # a progress bar runs the user's iterator
    stream = _receiver(frame) if name in ("write", "flush") else ...
    return isinstance(stream, IOBase) or stream is sys.stdout or stream is sys.stderr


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
    caller = frame.f_back or frame
    has_arguments = caller.f_code.co_code[caller.f_lasti + 1] > 0
    return not (has_arguments and "RandomState" in caller.f_code.co_names)
