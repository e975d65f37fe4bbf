"""`nn.compile`: keeps a function's traces, and picks one that still holds."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from functools import update_wrapper
from types import MethodType
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeAlias, TypeVar

from nnkit.autograd.modes import modes
from nnkit.backends.cpu.workspace import Workspace
from nnkit.errors import DTypeError
from nnkit.jit.outline import ARRAY, SEQUENCE, TENSOR, Outline, in_words, parts, split

if TYPE_CHECKING:
    from nnkit.jit.variant import Variant

P = ParamSpec("P")
R = TypeVar("R")

# Whether gradients are recorded, the named arguments, and then each positional one.
Key: TypeAlias = tuple[Any, ...]

_MOST_KEYS = 256
_MOST_VARIANTS = 8  # for one key
_RETRACES_BEFORE_WARNING = 4
_NO_OPTIONS = split({}, [])


class Compiled(Generic[P, R]):
    """A compiled function. `traces` counts how often it was traced."""

    def __init__(self, function: Callable[P, R]) -> None:
        update_wrapper(self, function, updated=())
        self._function = function
        self._variants: dict[Key, list[Variant]] = {}
        self._latest: tuple[Key, Variant] | None = None
        self._workspace = Workspace()
        self._tracing, self._writing = threading.Lock(), threading.Lock()
        self._reason, self._culprit, self._streak, self._warned = "", "", 0, False
        self.traces = 0

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if modes.trace is not None:  # it becomes part of the function that is being traced
            return self._function(*args, **kwargs)
        leaves: list[Any] = []
        positional = tuple([split(argument, leaves) for argument in args])
        key = modes.recording, positional, split(kwargs, leaves) if kwargs else _NO_OPTIONS
        for variant in self._variants.get(key, ()):
            if not variant.guards.changed():
                self._streak = 0
                break
        else:
            variant = self._retrace(key)
        self._latest = key, variant
        result: R = variant.run(leaves)
        return result

    def explain(self) -> str:
        """The plan of the latest call, and why the function was last traced."""
        if self._latest is None:
            return "not traced yet"
        return f"{self._latest[1].explain()}\ntraced {self.traces} time(s), last for {self._reason}"

    def _retrace(self, key: Key) -> Variant:
        from nnkit.jit.variant import make_variant  # brings in LLVM

        with self._tracing:
            for variant in self._variants.get(key, ()):  # another thread may have just done it
                if not variant.guards.changed():
                    return variant
            self._note_reason(key)
            outline = SEQUENCE, tuple, ((SEQUENCE, tuple, key[1]), key[2])
            variant = make_variant(self._function, outline, self._workspace, self._writing)
            self._variants[key] = [variant, *self._variants.pop(key, ())][:_MOST_VARIANTS]
            if len(self._variants) > _MOST_KEYS:
                del self._variants[next(iter(self._variants))]
            self.traces += 1
        return variant

    def _note_reason(self, key: Key) -> None:
        if key in self._variants:
            culprit = self._variants[key][0].guards.changed() or "a value"
            self._reason = f"a change in {culprit}"
        elif self._latest is None:
            culprit, self._reason = "", "the first call"
        else:
            culprit, self._reason = self._difference(self._latest[0], key)
        self._streak = self._streak + 1 if culprit and culprit == self._culprit else 1
        self._culprit = culprit
        if self._streak >= _RETRACES_BEFORE_WARNING and not self._warned:
            self._warned = True
            warnings.warn(
                f"nn.compile traces again on every call, which is slow, because {culprit} keeps "
                "changing; pass it in as a tensor",
                RuntimeWarning,
                stacklevel=4,
            )

    def _difference(self, old: Key, new: Key) -> tuple[str, str]:
        """The argument to blame, if passing it as a tensor would help, and the change in words."""
        for (path, before), (_, after) in zip(self._parts(old), self._parts(new), strict=False):
            if before != after:
                culprit = "" if after[0] in (ARRAY, TENSOR) else path
                return culprit, f"a change in {path}, from {in_words(before)} to {in_words(after)}"
        return "", "a change in the gradient mode"

    def _parts(self, key: Key) -> list[tuple[str, Outline]]:
        code = getattr(self._function, "__code__", None)
        names = (
            code.co_varnames[isinstance(self._function, MethodType) : code.co_argcount]
            if code
            else ()
        )
        found = [("the arguments", (SEQUENCE, tuple, len(key[1])))]
        for position, outline in enumerate(key[1]):
            found += parts(
                outline, f"argument {names[position] if position < len(names) else position}"
            )
        return [*found, *parts(key[2], "kwargs")]

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[object, ...]:
        return Compiled, (self._function,)  # a copy traces for itself


def compile(function: Callable[P, R]) -> Compiled[P, R]:
    """Runs `function`, with any backward pass and optimizer step in it, as one native call.

    It gives the uncompiled results up to rounding, or it raises. Tensors and arrays among the
    arguments, and all fields, are read at each call; other Python runs only while it is traced.
    """
    if not callable(function):
        raise DTypeError(f"expected a function or module to compile, got {type(function).__name__}")
    return Compiled(function)
