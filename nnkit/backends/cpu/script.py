"""A small graph as straight-line NumPy calls: the same bits as op by op, without the dispatch."""

from collections.abc import Callable, Sequence
from typing import Any

from nnkit.backends.cpu.arrays import on_numpy
from nnkit.backends.cpu.source import Source
from nnkit.graph import primitives
from nnkit.graph.nodes import CHECK, CONSTANT, INPUT, Graph, Node


def script(
    graph: Graph, failures: Sequence[Callable[..., Exception]], upstream: Node | None
) -> Callable[..., Any]:
    """A function of the inputs before `upstream`. It gives the first output, and a function.

    That one takes the value of `upstream`, and gives the other outputs from what the first kept.
    """
    source, names = Source(), graph.labels()
    early = set(graph._replace(outputs=graph.outputs[:1]).pruned().nodes)
    forward: list[str] = []
    backward: list[str] = []
    for node in graph.nodes:
        operands = [names[operand] for operand in node.operands]
        lines = forward if node in early else backward
        if node.primitive is CONSTANT:
            names[node] = source.name(node.params["value"])
        elif node.primitive is CHECK:
            failure = source.name(failures[node.params["number"]])
            lines.append(f"if not {operands[0]}: raise {failure}({', '.join(operands[1:])})")
        elif node.primitive is primitives.reshape and node.shape == node.operands[0].shape:
            names[node] = operands[0]
        elif node.primitive is not INPUT:
            operands += [f"{name}={source.name(value)}" for name, value in node.params.items()]
            lines.append(
                f"{names[node]} = {source.name(on_numpy(node.primitive))}({', '.join(operands)})"
            )

    first, *others = (names[node] for node in graph.outputs)
    if upstream is not None:
        backward.append(f"return {', '.join(others)},")
        forward += [f"def backward({names[upstream]}):", *(f"    {line}" for line in backward)]
    parameters = ", ".join(names[node] for node in graph.inputs if node is not upstream)
    return source.function(parameters, [*forward, f"return {first}, {upstream and 'backward'}"])
