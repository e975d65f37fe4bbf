"""Loops whose body is a graph of its own. Each turn works in cache, and threads share the turns.

A node has one value, so a loop's results lie one after another in one flat node.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from math import prod

import xxhash

from nnkit.graph.ir import INPUT, Graph, Node, marker
from nnkit.graph.primitives import Inferred, Kind, Shape, Shaped

_RESULT_ALIGNMENT = 16  # elements


class Body:
    """`trace(inputs)` gives its graph for any layout of the inputs, and `sample` is one such graph.

    The graph has no checks, and its outputs have one dtype.
    """

    def __init__(self, trace: Callable[[Sequence[Node]], Graph], inputs: Sequence[Shaped]) -> None:
        self.trace = trace
        self.sample = trace([Node(INPUT, shape=x.shape, dtype=x.dtype) for x in inputs])

    def __repr__(self) -> str:
        digest = xxhash.xxh3_128_hexdigest(repr(self.sample.signature()).encode())
        return f"<{len(self.sample.nodes)} nodes, {digest}>"


def result_starts(results: Sequence[Shape]) -> list[int]:
    """Where each result starts in the flat node, and then where that ends."""
    sizes = [-(-prod(shape) // _RESULT_ALIGNMENT) * _RESULT_ALIGNMENT for shape in results]
    return [0, *accumulate(sizes)]


def _infer(*operands: Shaped, body: Body, results: Sequence[Shape], **_: int) -> Inferred:
    return (result_starts(results)[-1],), body.sample.outputs[0].dtype


# The body runs on each matrix of its operands, which are stacked alike.
EACH = marker("each", Kind.OPAQUE, _infer)
# The operands are `states` first states, `sequences` with time as their first axis, and constants.
# The body turns states, items and constants into the next states and further results. A state's
# result includes its first state. The rows of states and items are independent samples.
SCAN = marker("scan", Kind.OPAQUE, _infer)
