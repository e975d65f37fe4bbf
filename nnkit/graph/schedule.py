"""The passes, in order: from a traced graph to steps whose every value has a place."""

from nnkit.graph.copies import insert_copies
from nnkit.graph.fusion import fuse
from nnkit.graph.memory import Memory, plan_memory
from nnkit.graph.nodes import Graph
from nnkit.graph.simplify import simplify
from nnkit.graph.split import split_reductions
from nnkit.graph.vectors import unfold_vector_products


def schedule(graph: Graph) -> tuple[Graph, Memory]:
    graph = insert_copies(split_reductions(simplify(unfold_vector_products(graph))))
    return graph, plan_memory(graph, fuse(graph))
