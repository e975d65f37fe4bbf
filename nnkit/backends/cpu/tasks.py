"""The ABI between Python and kernels: tasks, their arguments, and the workers' mailboxes."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from nnkit.graph.ir import Node
from nnkit.graph.layouts import Layout
from nnkit.graph.schedule.memory import ALIGNMENT, Memory

# A task is five words: a kernel, its argument block, its first and last unit, and the number of
# tasks in its step.
PARTS = 4
TASK_BYTES = 5 * 8

# The mailboxes has a seat for each thread. No two share a cache line.
MAILBOX_WORDS = 16
# A helper's has a task, its arrays, whether the helper sleeps, and the lock that it sleeps on.
ARRAYS, ASLEEP, LOCK = 1, 2, 3
# The caller's has whether some plan is using the helpers, and two functions on locks.
BUSY, ACQUIRE, RELEASE = 0, 1, 2


class Scratch(NamedTuple):
    """Memory that one part of a step has to itself."""

    part: int
    size: int


class Fixed(NamedTuple):
    """A constant of a loop's body."""

    constant: Node


class Nested(NamedTuple):
    """The body of a loop."""

    tasks: Sequence["Task"]
    memory: Memory


# An integer takes one word and the others two: where a body's tasks start and end, or the position
# of an array and a byte offset into it. For a position of -1, the offset is an address.
Arguments: TypeAlias = Sequence[int | Layout | Scratch | Fixed | Nested]


class Task(NamedTuple):
    """One call of a kernel."""

    source: str
    args: Arguments
    first: int = 0
    last: int = 1


def scratch_needed(tasks: Iterable[Task]) -> tuple[int, int]:
    """How many parts have scratch memory, and the bytes of each. It lies after the arena."""
    scratches = [x for task in tasks for x in task.args if type(x) is Scratch]
    size = max((x.size for x in scratches), default=0)
    return max((x.part + 1 for x in scratches), default=0), -(-size // ALIGNMENT) * ALIGNMENT


def calling(routine: str, *constants: object) -> str:
    """The source of a kernel that only calls one of the library's routines."""
    arguments = ", ".join([*map(str, constants), "a, b, c, d"])
    return f"def kernel(a, b, c, d):\n    return {routine}({arguments})\n"


def spans(units: int, parts: int) -> list[tuple[int, int]]:
    """At most `parts` even ranges, none of them empty."""
    parts = max(1, min(parts, units))
    return list(pairwise(units * part // parts for part in range(parts + 1)))


def shared_out(source: str, args: Arguments, units: int, parts: int) -> list[Task]:
    return [Task(source, args, first, last) for first, last in spans(units, parts)]
