"""The words that Python and native code share: tasks, and the board on which they are posted."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from nnkit.graph.layouts import Layout

# A task is five words: a kernel, its argument block, its first and last unit, and the number of
# tasks in its step.
PARTS = 4
TASK_BYTES = 5 * 8

# The board has a seat for each thread. No two share a cache line.
SEAT_WORDS = 16


class Task(NamedTuple):
    """One call of a kernel. In the block, a layout stands for its array and its byte offset."""

    source: str
    block: Sequence[int | Layout]
    first: int = 0
    last: int = 1


def calling(routine: str, *constants: object) -> str:
    """The source of a kernel that only calls one of the library's routines."""
    arguments = ", ".join([*map(str, constants), "a, b, c, d"])
    return f"def kernel(a, b, c, d):\n    return {routine}({arguments})\n"


def spans(units: int, parts: int) -> list[tuple[int, int]]:
    """At most `parts` even ranges, none of them empty."""
    parts = max(1, min(parts, units))
    return list(pairwise(units * part // parts for part in range(parts + 1)))


def shared_out(source: str, block: Sequence[int | Layout], units: int, parts: int) -> list[Task]:
    return [Task(source, block, first, last) for first, last in spans(units, parts)]
