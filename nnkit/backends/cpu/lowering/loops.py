"""Lowers `each` and `scan` loops: for each turn, where the arrays of the body lie."""

from collections.abc import Callable, Sequence
from itertools import product
from math import prod
from typing import TypeAlias

from nnkit.backends.cpu.tasks import Nested, Scratch, Task, TurnArgs, calling, scratch_needed, spans
from nnkit.graph import primitives
from nnkit.graph.ir import INPUT, Graph, Node
from nnkit.graph.layouts import Layout, layout_of

Lower: TypeAlias = Callable[[Graph], Nested]

_WORTH_A_THREAD = 1 << 15  # elements of a scan's results
_FEWEST_SAMPLES = 4  # each thread reads all of the weights, at every step


def each_tasks(node: Node, results: list[Layout], threads: int, lower: Lower) -> list[Task]:
    stacks = [*map(layout_of, node.operands), *results]
    turns = [[x.at(at) for x in stacks] for at in product(*map(range, stacks[0].shape[:-2]))]
    body = _lowered(node, turns[0], lower)
    parts = spans(len(turns), threads)
    return [_task(body, turns[first:last], n) for n, (first, last) in enumerate(parts)]


def scan_tasks(node: Node, histories: list[Layout], threads: int, lower: Lower) -> list[Task]:
    """The first states must be in their results already. Each thread takes some of the samples."""
    states, reverse = node.params["states"], node.params["reverse"]
    given, end = [*map(layout_of, node.operands)], states + node.params["sequences"]
    length, samples, _ = given[states].shape
    elements = sum(prod(x.shape) for x in histories)
    parts = min(threads, samples // _FEWEST_SAMPLES, elements // _WORTH_A_THREAD)
    tasks: list[Task] = []
    bodies: dict[int, Nested] = {}
    for first, last in spans(samples, parts):
        key = slice(None), slice(first, last)
        own = [x.viewed(primitives.basic_slice, key=key) for x in given[states:end] + histories]
        items, results = own[: end - states], own[end - states :]
        turns = [
            [
                *(x.at([time + reverse]) for x in results[:states]),
                *(x.at([time]) for x in items),
                *given[end:],
                *(x.at([time + 1 - reverse]) for x in results[:states]),
                *(x.at([time]) for x in results[states:]),
            ]
            for time in range(length)[:: -1 if reverse else 1]
        ]
        if last - first not in bodies:
            bodies[last - first] = _lowered(node, turns[0], lower)
        tasks.append(_task(bodies[last - first], turns, len(tasks)))
    return tasks


def _lowered(node: Node, turn: Sequence[Layout], lower: Lower) -> Nested:
    inputs = [
        Node(INPUT, shape=x.shape, dtype=x.base.dtype, strides=x.strides)
        for x in turn[: len(node.operands)]
    ]
    body = node.params["body"].inlined(inputs)
    assert [x.shape for x in body.outputs] == [x.shape for x in turn[len(inputs) :]]
    return lower(body)


def _task(body: Nested, turns: Sequence[Sequence[Layout]], part: int) -> Task:
    arena = Scratch(part, body.memory.arena_bytes + prod(scratch_needed(body.tasks)))
    constants = [node.params["value"].ctypes.data for node in body.memory.constants]
    layouts = [x for turn in turns for x in turn]
    args = TurnArgs(body, len(body.tasks), layouts, len(turns[0]), constants, len(constants), arena)
    return Task(calling("run_turns"), args, 0, len(turns))
