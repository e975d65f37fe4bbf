"""Runs a graph that writes its last inputs, on whichever fields it is given."""

import threading
from collections.abc import Sequence

from nnkit.autograd.variable import Variable
from nnkit.backends.cpu.large import WORKSPACE
from nnkit.backends.cpu.plan import Plan
from nnkit.backends.plans import Owner
from nnkit.graph.nodes import Graph
from nnkit.graph.primitives import Array


class _Running(threading.local):
    fields: Sequence[Variable] = ()


_running = _Running()


class Overwriting(Owner):
    def __init__(self, graph: Graph) -> None:
        super().__init__(failures=())
        self._plan, self._inputs = Plan(graph, WORKSPACE, self), len(graph.inputs)

    def __call__(self, arguments: list[Array], fields: Sequence[Variable]) -> None:
        _running.fields = fields
        try:
            self._plan.run(arguments + [field._data for field in fields])
        finally:
            _running.fields = ()

    def unshare(self, inputs: list[Array]) -> None:
        for position, field in enumerate(_running.fields, self._inputs - len(_running.fields)):
            inputs[position] = None  # or the list would count as another holder
            field._unshare()
            inputs[position] = field._data
