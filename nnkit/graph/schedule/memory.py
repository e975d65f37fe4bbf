"""Memory planning: each stored value lies in a field (buffer donation), an output or an arena."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import prod
from sys import maxsize
from typing import NamedTuple

from nnkit.graph import primitives
from nnkit.graph.ir import CHECK, CONSTANT, Graph, Node
from nnkit.graph.layouts import Layout, base_of, layout_of
from nnkit.graph.schedule.steps import IterationSpace, Step

ALIGNMENT = 64
_SMALL = 4096  # elements


def round_up(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


class Place(NamedTuple):
    """A byte offset into one of a run's arrays: its inputs, outputs, constants, and arena."""

    array: int
    offset: int = 0


class Memory(NamedTuple):
    steps: list[Step]
    places: dict[Node, Place]
    constants: list[Node]
    arena: int  # its position among the arrays
    arena_bytes: int

    def locate(self, layout: Layout) -> Place:
        array, offset = self.places[layout.base]
        return Place(array, offset + layout.offset * layout.base.dtype.itemsize)

    def is_updated_in_place(self, op: Node) -> bool:
        """Then its first stage, which would copy its operand onto itself, is left out."""
        start = updated_operand(op)
        return start is not None and self.places.get(start) == self.places[op]


def plan_memory(graph: Graph, fused: Sequence[Step], runs_past_checks: bool = False) -> Memory:
    """With `runs_past_checks`, only loops and in-place updates stop at a failed check.

    The other opaque ops must then touch neither a field nor what a check has to show for itself.
    """
    constants = [node for node in graph.nodes if node.primitive is CONSTANT]
    arrays = [*graph.inputs, *graph.outputs, *constants]
    places = {node: Place(position) for position, node in enumerate(arrays)}

    steps = list(fused)
    readers = _readers(steps)
    writers = {node: position for position, step in enumerate(steps) for node in step.stored}
    checks, products = (_positions(steps, primitive) for primitive in (CHECK, primitives.matmul))
    for target, value in graph.writes.items():
        at = writers[value]
        in_place = (
            max(readers[target], default=0) <= at
            and _may_overwrite(steps[at], target)
            and not (
                runs_past_checks and steps[at].space is None and updated_operand(value) is None
            )
            # A check that precedes the write in the program must be able to prevent it.
            and all((target, value) in graph.pending(steps[n].nodes[0]) for n in checks if n > at)
            # Other threads wait from the first write on, so a small one follows the heavy work.
            and (value.size > _SMALL or at >= max(products, default=0))
        )
        if not in_place:
            value = Node(primitives.copy, value)
            steps.append(Step(IterationSpace(value.shape), value))
        places[value] = places[target]

    last_readers = [steps[position] for position in checks] if runs_past_checks else []
    offsets, arena_bytes = _pack([*steps, *last_readers], places)
    places |= {node: Place(len(arrays), offset) for node, offset in offsets.items()}
    return Memory(steps, places, constants, len(arrays), arena_bytes)


def _positions(steps: Sequence[Step], op: primitives.Primitive) -> list[int]:
    return [position for position, step in enumerate(steps) if step.nodes[0].primitive is op]


def _readers(steps: Sequence[Step]) -> dict[Node, list[int]]:
    readers: dict[Node, list[int]] = defaultdict(list)
    for position, step in enumerate(steps):
        for operand in step.loaded:
            readers[base_of(operand)].append(position)
    return readers


def _may_overwrite(step: Step, target: Node) -> bool:
    """Whether the step reads each element of `target` only just before it would write that one."""
    reads = [operand for operand in step.loaded if base_of(operand) is target]
    if not reads:
        return True
    if step.space is None:
        op = step.nodes[0]
        return (
            reads == [target] and op.operands.count(target) == 1 and updated_operand(op) is target
        )
    in_order = all(x.size == target.size and layout_of(x).is_contiguous() for x in reads)
    return in_order and not step.space.axes and target.size == prod(step.space.shape)


def updated_operand(node: Node) -> Node | None:
    """The operand that an opaque op starts as a copy of, and so can update in place."""
    first = node.operands[0]
    lays_over = node.primitive is primitives.assemble and node.params["keys"][0] == (...,)
    return first if lays_over or node.primitive is primitives.put else None


def _pack(steps: Sequence[Step], placed: Mapping[Node, Place]) -> tuple[dict[Node, int], int]:
    """First fit. A slot is free again once its last reader has finished.

    A loop writes over an operand that it is the last to read, since that is already in cache.
    """
    readers = _readers(steps)
    gaps = [(0, maxsize)]  # start and end, in order
    expiring: dict[int, set[tuple[int, int]]] = defaultdict(set)  # slots, by their last step
    offsets: dict[Node, int] = {}
    total = 0
    for position, step in enumerate(steps):
        dying = dict.fromkeys(x for x in map(base_of, step.loaded) if readers[x][-1] == position)
        spent = [x for x in dying if x in offsets and step.space and _may_overwrite(step, x)]
        for node in step.written:
            if node in placed or node in offsets:
                continue
            size = round_up(node.nbytes)
            heir_to = [x for x in spent if (x.size, x.nbytes) == (node.size, node.nbytes)]
            if heir_to and node in step.stored:
                spent.remove(heir_to[0])
                start = offsets[heir_to[0]]
                expiring[position].discard((start, start + size))
            else:
                start = _take(gaps, size)
            expiring[max(readers[node], default=position)].add((start, start + size))
            offsets[node], total = start, max(total, start + size)
        for slot in expiring.pop(position, ()):
            _release(gaps, *slot)
    return offsets, total


def _take(gaps: list[tuple[int, int]], size: int) -> int:
    at, start, end = next((n, *gap) for n, gap in enumerate(gaps) if gap[1] - gap[0] >= size)
    gaps[at : at + 1] = [(start + size, end)] if start + size < end else []
    return start


def _release(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    if start == end:
        return
    at = bisect(gaps, (start, end))
    if gaps[at][0] == end:
        end = gaps.pop(at)[1]
    if at and gaps[at - 1][1] == start:
        at, start = at - 1, gaps.pop(at - 1)[0]
    gaps.insert(at, (start, end))
