"""Says why a function was traced again, and warns once if that happens call after call."""

import warnings
from collections.abc import Callable
from types import MethodType
from typing import Any

from nnkit.jit.outline import ARRAY, SEQUENCE, TENSOR, Call, Outline, in_words, parts

_TOO_MANY_IN_A_ROW = 4


class Retraces:
    def __init__(self, function: Callable[..., Any]) -> None:
        code = getattr(function, "__code__", None)
        names = code.co_varnames[: code.co_argcount] if code else ()
        self._names = names[isinstance(function, MethodType) :]
        self.reason, self.in_a_row = "the first call", 0
        self._culprit, self._warned = "", False

    def note_guard(self, culprit: str) -> None:
        self._note(culprit, f"a change in {culprit}")

    def note_call(self, old: Call, new: Call) -> None:
        for (path, before), (_, after) in zip(self._parts(old), self._parts(new), strict=False):
            if before != after:
                culprit = "" if after[0] in (ARRAY, TENSOR) else path  # a new shape is no mistake
                change = f"from {in_words(before)} to {in_words(after)}"
                return self._note(culprit, f"a change in {path}, {change}")
        return self._note("", "a change in the gradient mode")

    def _parts(self, call: Call) -> list[tuple[str, Outline]]:
        found: list[tuple[str, Outline]] = [
            ("the arguments", (SEQUENCE, tuple, len(call.positional)))
        ]
        for position, outline in enumerate(call.positional):
            name = self._names[position] if position < len(self._names) else position
            found += parts(outline, f"argument {name}")
        return [*found, *parts(call.named, "kwargs")]

    def _note(self, culprit: str, reason: str) -> None:
        self.in_a_row = self.in_a_row + 1 if culprit and culprit == self._culprit else 1
        self._culprit, self.reason = culprit, reason
        if self.in_a_row >= _TOO_MANY_IN_A_ROW and not self._warned:
            self._warned = True
            warnings.warn(
                f"nn.compile traces again on every call, which is slow, because {culprit} keeps "
                "changing; pass it in as a tensor",
                RuntimeWarning,
                stacklevel=6,
            )
