"""The passes, in order: from a traced graph to steps whose every value has a place."""

from nnkit.graph.copies import insert_copies
from nnkit.graph.folding import fold_products
from nnkit.graph.fusion import fuse
from nnkit.graph.hoist import hoist_views
from nnkit.graph.memory import Memory, plan_memory
from nnkit.graph.nodes import Graph
from nnkit.graph.orders import follow_memory_order
from nnkit.graph.simplify import simplify
from nnkit.graph.split import split_reductions
from nnkit.graph.vectors import unfold_vector_products

_PASSES = (
    unfold_vector_products,
    simplify,
    follow_memory_order,
    simplify,
    hoist_views,
    simplify,
    split_reductions,
)


def optimize(graph: Graph, folds: bool = True) -> Graph:
    """`folds` is for a device whose matrix product reads windows where they lie."""
    for rewrite in _PASSES:
        graph = rewrite(graph)
    return fold_products(graph) if folds else graph


def lay_out(optimized: Graph, runs_past_checks: bool = False) -> tuple[Graph, Memory]:
    graph = insert_copies(optimized)
    return graph, plan_memory(graph, fuse(graph), runs_past_checks)


def schedule(graph: Graph) -> tuple[Graph, Memory]:
    return lay_out(optimize(graph))
