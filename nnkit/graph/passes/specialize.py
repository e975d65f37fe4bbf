"""Specialization: fixes the symbolic sizes that call for another plan, and leaves the rest.

Afterwards each symbolic size of a shape is 2 or more, so the passes need only compare forms.
"""

from collections.abc import Iterator
from itertools import chain

from nnkit.graph import primitives
from nnkit.graph.ir import SCAN, Graph, Node
from nnkit.graph.passes.products import FEW, QUANTIZED_MATMUL
from nnkit.graph.primitives import Shape
from nnkit.graph.sizes import Symbols, fixed, is_local, is_symbolic, upper_bound


def specialize(graph: Graph, symbols: Symbols, is_adopted: bool = True) -> Graph:
    """Unless it `is_adopted`, the graph's sizes are still those that `symbols` came from."""
    known = len(symbols.replacements) if is_adopted else None
    shapes = {id(node.shape): node.shape for node in graph.nodes}.values()
    for limit, sizes in ((1, chain(*shapes)), (FEW, chain(*map(_few, graph.nodes)))):
        for size in symbols.adopt([*{id(n): n for n in sizes if is_symbolic(n)}.values()]):
            if not is_local(size) and size <= limit:
                fixed(size)
    slices = [x for x in graph.nodes if x.primitive is primitives.basic_slice]
    remainders = [x for node in slices for x in _remainders(node, symbols)]
    # One plan serves the sizes that all divide evenly, and another all the rest.
    if sum(remainders) <= 0:
        fixed(remainders)
    while known != len(symbols.replacements):
        known, graph = len(symbols.replacements), graph.with_sizes(symbols.adopt)
    return graph


def _few(node: Node) -> Shape:
    """The sizes that make a product one with a few vectors."""
    if node.primitive is primitives.matmul:
        return *node.shape[-2:], node.operands[0].shape[-1]
    if node.primitive is SCAN and not node.params["has_samples"]:
        return tuple(chain(*map(_few, node.params["body"].nodes)))
    return node.operands[0].shape[:1] if node.primitive in (SCAN, QUANTIZED_MATMUL) else ()


def _remainders(node: Node, symbols: Symbols) -> Iterator[int]:
    """What a slice leaves out because a size does not divide evenly, as pooling does."""
    if len(node.shape) == len(node.operands[0].shape):
        for whole, part in zip(node.operands[0].shape, node.shape, strict=True):
            if whole is not part and is_symbolic(whole):
                rest = symbols.adopt(whole) - symbols.adopt(part)
                if is_symbolic(rest) and upper_bound(rest) is not None and rest >= 0:
                    yield rest
