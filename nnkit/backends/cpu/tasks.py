"""The ABI between Python and kernels: tasks, their arguments, and the workers' mailboxes.

Each record here is packed into 64-bit words in the order of its fields. Python fills it by name,
and a kernel reads it by name through `unpack`.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from nnkit.graph.layouts import Layout
from nnkit.graph.schedule.memory import Memory, round_up

# Each thread has a mailbox of this many words, so that no two share a cache line.
MAILBOX_WORDS = 16
TASK, ARRAYS, ASLEEP, LOCK = range(4)  # a worker's: its work, and the lock that it sleeps on
BUSY, ACQUIRE, RELEASE = range(3)  # the caller's: whether the pool is in use, and C functions


class Scratch(NamedTuple):
    """Memory that one part of a step has to itself."""

    part: int
    size: int


# These take two words: an index into the run's list of arrays, and a byte offset. Any other field
# takes one. A list's word says how many words away its items lie.
ADDRESSES, ADDRESS_WORDS = (Layout, Scratch), 2


class Task(NamedTuple):
    """One call of a kernel, on a range of its units of work."""

    source: str
    args: Sequence[Any]
    first: int = 0
    last: int = 1


class Nested(NamedTuple):
    """The body of a loop. It is packed as the address of its first task."""

    tasks: Sequence[Task]
    memory: Memory


class PackedTask(NamedTuple):
    kernel: int
    args: int
    first: int
    last: int
    parts: int  # how many tasks of its stage may run at once


TASK_BYTES = 8 * len(PackedTask._fields)


class RunArgs(NamedTuple):
    start: int  # the address of the first task
    end: int
    mailboxes: int  # 0 to run on one thread


class TurnArgs(NamedTuple):
    """A body's arrays are those of the turn, then its constants, then its arena."""

    body: Nested
    tasks: int
    turns: list[Layout]
    per_turn: int
    constants: list[int]  # addresses
    constant_count: int
    arena: Scratch


class Axis(NamedTuple):
    size: int
    stride: int


class MatmulArgs(NamedTuple):
    x: Layout
    y: Layout
    result: Layout
    x_offsets: list[int]  # of each item of the stack
    y_offsets: list[int]
    result_offsets: list[int]
    rows: int
    columns: int
    inner: int
    y_down: int
    y_across: int
    result_down: int
    first_row: int
    row_axes: list[Axis]  # those that make up the rows of `x`, innermost first
    inner_axes: list[Axis]
    copied_across: int  # 0, or the column stride of an `x` to pack; the axes then describe `copy`
    copy: Scratch


class IndexArgs(NamedTuple):
    """Rows of `width` elements are picked among `size`, under each index of the first axis."""

    x: Layout
    indices: Layout
    result: Layout
    size: int
    picks: int
    width: int
    index_down: int  # 0 if one vector of indices serves the whole first axis


class LineArgs(NamedTuple):
    x: Layout
    result: Layout
    length: int  # of the axis of `x` that the kernel walks
    width: int  # of the result's last axis


class SparseArgs(NamedTuple):
    indices: Layout
    values: Layout
    dense: Layout
    result: Layout
    totals: Scratch  # the adjoint's sums for one stretch of every row
    features: int
    samples: int
    entries: int
    width: int
    index_down: int
    index_across: int
    value_down: int
    value_across: int


class RecastArgs(NamedTuple):
    pairs: int  # the list of arrays has this many inputs, and then their results
    ends: int  # the address of the inputs' cumulative sizes
    marks: int  # the address of a flag for each result


def scratch_needed(tasks: Iterable[Task]) -> tuple[int, int]:
    """How many parts have scratch memory, and the bytes of each. It lies after the arena."""
    scratches = [x for task in tasks for x in task.args if type(x) is Scratch]
    size = max((x.size for x in scratches), default=0)
    return max((x.part + 1 for x in scratches), default=0), round_up(size)


def calling(function: str, *constants: object) -> str:
    """The source of a kernel that specializes a hand-written one for some constants."""
    arguments = ", ".join([*map(str, constants), "a, b, c, d"])
    return f"def kernel(a, b, c, d):\n    return {function}({arguments})\n"


def spans(units: int, parts: int) -> list[tuple[int, int]]:
    """At most `parts` even ranges, none of them empty."""
    parts = max(1, min(parts, units))
    return list(pairwise(units * part // parts for part in range(parts + 1)))


def shared_out(source: str, args: Sequence[Any], units: int, parts: int) -> list[Task]:
    return [Task(source, args, first, last) for first, last in spans(units, parts)]
