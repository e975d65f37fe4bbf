import numpy as np
import pytest

from nnkit.backends.plans import NUMPY_TARGET
from nnkit.graph.ir import CALLBACK, CHECK, RESULT, evaluate
from nnkit.graph.passes.decompose import decompose
from nnkit.jit import program


class NumPyPlan:
    """Evaluates a trace for one value of each symbol, with no kernel to compile."""

    def __init__(self, graph, symbols, workspace, owner):
        self.graph, self.owner, self.inputs = (
            graph.with_sizes(symbols.evaluated),
            owner,
            symbols.inputs(),
        )
        self.graph, self.symbols = decompose(self.graph, NUMPY_TARGET), symbols.at(self.inputs)

    def bind(self, inputs):
        return self if list(inputs) == self.inputs else None

    def run(self, inputs):
        known = dict(zip(self.graph.inputs, inputs, strict=True))
        for node in self.graph.nodes:
            if node.primitive is CALLBACK:
                known[node] = [np.empty(*x) for x in node.results]
                arrays = [*known[node], *(evaluate(x, known) for x in node.operands)]
                self.owner.call_back(node.params["number"], self.symbols, *arrays)
            elif node.primitive is RESULT:
                known[node] = known[node.operands[0]][node.params["index"]]
            elif node.primitive is CHECK and not evaluate(node.operands[0], known):
                with self.symbols.bound():
                    raise self.owner.fail(node, [evaluate(x, known) for x in node.operands])
        outputs = [evaluate(node, known).copy() for node in self.graph.outputs]
        for position, node in zip(self.owner.written, self.graph.writes.values(), strict=True):
            self.owner.complete(position, evaluate(node, known).copy())
        return outputs


@pytest.fixture
def quick_plans(request, monkeypatch):
    """For tests of tracing. They take real kernels with --complete, or if their name says so."""
    if not request.config.getoption("complete") and "kernels" not in request.node.name:
        monkeypatch.setattr(program, "Plan", NumPyPlan)
