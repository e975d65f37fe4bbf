"""Runs a function once on stand-ins, and keeps what it did."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nnkit.autograd.base import TensorBase
from nnkit.autograd.modes import tracing
from nnkit.autograd.operands import as_plain
from nnkit.autograd.ops.creation import tensor
from nnkit.autograd.plain import PlainTensor
from nnkit.autograd.records import Record
from nnkit.autograd.tensor import Tensor
from nnkit.autograd.tracing import Trace
from nnkit.errors import CompileError
from nnkit.graph.nodes import INPUT, Graph, Node
from nnkit.jit.outline import ARRAY, INTERIOR, LEAF, Call, Outline, split
from nnkit.jit.values import Known

_FROM_OUTSIDE = (
    "gradients cannot flow out of a compiled function into the history of its argument; compute "
    "that argument inside the function too, or pass it with .detach()"
)


class Recording(NamedTuple):
    """`result` outlines what the function returned. Its new leaves are the graph's outputs, or,
    where `captured` has one, tensors from outside whose identity matters."""

    trace: Trace
    graph: Graph
    takes_array: list[bool]  # for each leaf of the arguments; the others are tensors
    result: Outline
    captured: list[TensorBase | None]

    def signature(self) -> object:
        fields = [id(field) for field in self.trace.fields.values()]
        return self.graph.signature(), fields, self.result, [id(x) for x in self.captured]


def record(function: Callable[..., Any], call: Call) -> Recording:
    trace = Trace(may_use_gpu=True)

    def stand_in(part: Outline) -> Tensor:
        node = trace.argument(
            Node(INPUT, shape=part[1], dtype=as_plain(np.empty(0, part[2])).dtype)
        )
        if part[0] == ARRAY:
            return PlainTensor._holding(node)
        trace.placed(node, part[3])
        source = Record(obstacle=_FROM_OUTSIDE) if part[4] == INTERIOR else None
        argument = Tensor.wrap(node, source)
        argument._tracked |= part[4] == LEAF
        return argument

    leaves: list[Any] = []
    arguments, options = call.arguments(leaves, stand_in)
    takes_array = [leaf.is_plain for leaf in leaves]
    given = _contents((arguments, options))
    with tracing(trace):
        result = split(function(*arguments, **options), leaves)
        if _contents((arguments, options)) != given:
            raise CompileError(
                "the function changes a list, dict or object among its arguments, but it is given "
                "copies, and later calls run no Python; return the new values instead"
            )
        returned = [
            x if isinstance(x, TensorBase) else tensor(x) for x in leaves[len(takes_array) :]
        ]
        captured = [x if x._tracked and type(x._data) is not Node else None for x in returned]
        outputs = [
            trace.read(x) for x, kept in zip(returned, captured, strict=True) if kept is None
        ]
    return Recording(trace, trace.graph(outputs), takes_array, result, captured)


def _contents(value: object) -> tuple[Outline, list[Known]]:
    leaves: list[Any] = []
    return split(value, leaves), [Known(leaf) for leaf in leaves]
