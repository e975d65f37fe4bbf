"""The passes, in order: from a traced graph to steps whose every value has a place."""

from nnkit.graph.ir import Graph, Target
from nnkit.graph.passes.copies import insert_copies
from nnkit.graph.passes.decompose import decompose
from nnkit.graph.passes.hoist_views import hoist_views
from nnkit.graph.passes.memory_order import follow_memory_order
from nnkit.graph.passes.products import fold_products, unfold_vector_products, widen_products
from nnkit.graph.passes.simplify import simplify
from nnkit.graph.passes.split_reductions import split_reductions
from nnkit.graph.schedule.fusion import fuse
from nnkit.graph.schedule.memory import Memory, plan_memory

_PASSES = (
    widen_products,
    unfold_vector_products,
    simplify,
    follow_memory_order,
    simplify,
    hoist_views,
    simplify,
    split_reductions,
)


def optimize(graph: Graph, target: Target) -> Graph:
    graph = decompose(graph, target)
    for rewrite in _PASSES:
        graph = rewrite(graph)
    return fold_products(graph) if target.folds_products else graph


def lay_out(optimized: Graph, runs_past_checks: bool = False) -> tuple[Graph, Memory]:
    graph = insert_copies(optimized)
    return graph, plan_memory(graph, fuse(graph), runs_past_checks)


def schedule(graph: Graph, target: Target) -> tuple[Graph, Memory]:
    return lay_out(optimize(graph, target))
