"""Recognizes, in one go, a call that is just like the last one."""

from collections import Counter
from collections.abc import Callable
from itertools import combinations
from typing import Any

import numpy as np

from nnkit.autograd.modes import modes
from nnkit.autograd.tensor import Tensor
from nnkit.backends.cpu.source import Source
from nnkit.jit.guards import Guards
from nnkit.jit.outline import AGAIN, ARRAY, TENSOR, UNTRACKED, Call, Outline
from nnkit.jit.program import Program

_MOST_COMPARED = 6  # arguments of one outline, each with each; more go into a set


def shortcut(
    call: Call, guards: Guards, program: Program
) -> Callable[[tuple[Any, ...]], Any] | None:
    """A function that runs the program on positional arguments, or else gives `NotImplemented`.

    There is none unless the call passes only arrays and tensors. Declining is always safe.
    """
    source = Source()
    firsts = [n for n, part in enumerate(call.positional) if part[0] != AGAIN]
    tests = [_test(source, f"leaves[{n}]", call.positional[n]) for n in firsts]
    if call.named[2] or not all(tests):
        return None
    for n, part in enumerate(call.positional):
        if part[0] == AGAIN:
            tests.append(f"leaves[{n}] is leaves[{firsts[part[1]]}]")
    for part, count in Counter(call.positional[n] for n in firsts).items():
        alike = [f"leaves[{n}]" for n in firsts if call.positional[n] == part]
        if count > _MOST_COMPARED:
            tests.append(f"len({{{', '.join(f'id({x})' for x in alike)}}}) == {count}")
        else:
            tests += [f"{first} is not {second}" for first, second in combinations(alike, 2)]
    distinct = f"leaves = [{', '.join(f'leaves[{n}]' for n in firsts)}]"
    ordinary = {**vars(modes), "recording": call.recording}  # no trace is under way, and no watcher
    tests[:0] = [
        f"len(leaves) == {len(call.positional)}",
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
            *([distinct] if len(firsts) < len(call.positional) else []),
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

    if part[0] == ARRAY and part[3] is np.ndarray:
        return is_array(value)
    if part[0] == TENSOR and part[4] == UNTRACKED:
        is_tensor = f"type({value}) is {source.name(Tensor)} and not {value}._tracked"
        return f"{is_tensor} and {is_array(f'{value}._data')}"
    return ""
