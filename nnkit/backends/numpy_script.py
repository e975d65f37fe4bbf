"""A small graph as straight-line NumPy calls: the same bits as op by op, without the dispatch."""

from collections.abc import Callable, Sequence
from typing import Any

from nnkit.backends.large import large_from
from nnkit.backends.numpy_ops import on_numpy
from nnkit.backends.python_source import FunctionBuilder
from nnkit.graph import primitives
from nnkit.graph.ir import CHECK, CONSTANT, INPUT, Graph, Node, evaluate
from nnkit.graph.layouts import base_of
from nnkit.graph.primitives import Array


def is_small(graph: Graph) -> bool:
    """Whether each of its operations would run on NumPy by itself too."""
    return all(
        x.size < large_from(node.primitive) for node in graph.nodes for x in (node, *node.operands)
    )


def script(
    graph: Graph, failures: Sequence[Callable[..., Exception]], upstream: Node | None = None
) -> Callable[..., Any]:
    """A function from the inputs to the outputs.

    With `upstream`, an input that comes later, it gives the first output and a function instead.
    That one takes the late input, and gives the other outputs from what the first has kept.
    """
    source, names = FunctionBuilder(), graph.labels()
    first = graph if upstream is None else graph._replace(outputs=graph.outputs[:1]).pruned()
    early = set(first.nodes)
    now: list[str] = []
    later: list[str] = []
    fixed: dict[Node, Array] = {}
    fresh = {*map(base_of, graph.outputs)}  # the caller may write to these, through DLPack
    for node in graph.nodes:
        operands = [names[operand] for operand in node.operands]
        lines = now if node in early else later
        is_fixed = node.primitive not in (INPUT, CHECK) and all(x in fixed for x in node.operands)
        if node.primitive is CONSTANT or (is_fixed and node not in fresh):
            fixed[node] = evaluate(node, fixed)
            names[node] = source.name(fixed[node])
        elif node.primitive is CHECK:
            failure = source.name(failures[node.params["number"]])
            lines.append(f"if not {operands[0]}: raise {failure}({', '.join(operands[1:])})")
        elif node.primitive is primitives.reshape and node.shape == node.operands[0].shape:
            names[node] = operands[0]
        elif node.primitive is not INPUT:
            operands += [f"{name}={source.name(value)}" for name, value in node.params.items()]
            function = source.name(on_numpy(node.primitive))
            lines.append(f"{names[node]} = {function}({', '.join(operands)})")

    outputs = [names[node] for node in graph.outputs]
    if upstream is not None:
        later.append(f"return [{', '.join(outputs[1:])}]")
        now += [f"def backward({names[upstream]}):", *(f"    {line}" for line in later)]
        outputs[1:] = ["backward"]
    parameters = ", ".join(names[node] for node in graph.inputs if node is not upstream)
    return source.function(parameters, [*now, f"return [{', '.join(outputs)}]"])
