"""Recognizes, in one go, a call that is just like the last one."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nnkit.autograd.modes import modes
from nnkit.autograd.tensor import Tensor
from nnkit.backends.cpu.source import Source
from nnkit.jit.guards import Guards
from nnkit.jit.outline import ARRAY, TENSOR, UNTRACKED, Call, Outline
from nnkit.jit.program import Program


def shortcut(
    call: Call, guards: Guards, program: Program
) -> Callable[[tuple[Any, ...]], Any] | None:
    """A function that runs the program on positional arguments, or else gives `NotImplemented`.

    There is none unless the call passes only arrays and tensors. Declining is always safe.
    """
    source = Source()
    tests = [_test(source, f"leaves[{n}]", part) for n, part in enumerate(call.positional)]
    if call.named[2] or not all(tests):
        return None
    ordinary = {**vars(modes), "recording": call.recording}  # no trace is under way, and no watcher
    tests[:0] = [
        f"len(leaves) == {len(tests)}",
        f"{source.name(modes)}.__dict__ == {source.name(ordinary)}",
    ]
    return source.function(
        "leaves",
        [
            "try:",
            f"    if not ({' and '.join([*tests, guards.quick_test(source)])}):",
            "        return NotImplemented",
            "except Exception:",
            "    return NotImplemented",
            *program.body(source),
        ],
    )


def _test(source: Source, value: str, part: Outline) -> str:
    """An expression that holds only if `split` would give `part` for the value."""

    def is_array(array: str) -> str:
        return (
            f"type({array}) is {source.name(np.ndarray)} and {array}.shape == {part[1]} "
            f"and {array}.dtype is {source.name(part[2])}"
        )

    if part[0] == ARRAY:
        return f"{is_array(value)} and {value}.flags.c_contiguous"
    if part[0] == TENSOR and part[4] == UNTRACKED:
        is_tensor = f"type({value}) is {source.name(Tensor)} and not {value}._tracked"
        return f"{is_tensor} and {is_array(f'{value}._data')}"
    return ""
