"""Records the operations of a function as a graph, in place of running them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from nnkit.autograd.base import TensorBase
from nnkit.errors import Error
from nnkit.graph.dtypes import FLOAT64
from nnkit.graph.nodes import CHECK, INPUT, Graph, Node, constant
from nnkit.graph.primitives import Primitive

if TYPE_CHECKING:
    from nnkit.autograd.variable import Variable


class LeftCpu(BaseException):
    """Ends a trace that met another device. It passes through the traced code's handlers."""


class HostInput(NamedTuple):
    """An input that Python computes before each run, from the value of `argument`."""

    compute: Callable[[Any], float]
    argument: Node


class Trace:
    """Fields keep their real values meanwhile: the trace tracks what they would hold."""

    def __init__(self) -> None:
        self._nodes: dict[Node, None] = {}
        self._constants: dict[int, tuple[object, Node]] = {}
        self._field_inputs: dict[int, Node] = {}
        self.arguments: list[Node] = []
        self.fields: dict[Node, Variable] = {}
        self.hosts: dict[Node, HostInput] = {}
        self.writes: dict[Node, Node] = {}
        self.failures: list[Callable[..., Error]] = []  # by the number of the check
        self.afterwards: list[Callable[[], object]] = []
        self.modules: list[object] = []

    def add(self, primitive: Primitive, *operands: Node, **params: Any) -> Node:
        return self._keep(Node(primitive, *operands, **params))

    def _keep(self, node: Node) -> Node:
        self._nodes[node] = None
        return node

    def argument(self, node: Node) -> Node:
        self.arguments.append(self._keep(node))
        return node

    def read(self, tensor: TensorBase) -> Node:
        if type(tensor._data) is Node and tensor._data in self._nodes:
            return tensor._data
        if tensor.is_mutable:
            target = self._input_for(tensor)
            return self.writes.get(target, target)
        array = self._array_of(tensor)
        if id(array) not in self._constants:
            self._constants[id(array)] = array, self._keep(constant(array))
        return self._constants[id(array)][1]

    def write(self, field: Variable, value: Node) -> None:
        self.writes[self._input_for(field)] = value

    def _input_for(self, field: Any) -> Node:
        if id(field) not in self._field_inputs:
            array = self._array_of(field)
            node = self.add(INPUT, shape=array.shape, dtype=array.dtype)
            self._field_inputs[id(field)], self.fields[node] = node, field
        return self._field_inputs[id(field)]

    def _array_of(self, tensor: TensorBase) -> Any:
        array = tensor._array()
        return array if isinstance(array, np.ndarray) else self.leave_cpu()

    def leave_cpu(self) -> NoReturn:
        raise LeftCpu

    def from_host(self, compute: Callable[[Any], float], argument: TensorBase) -> Node:
        host = HostInput(compute, self.read(argument))
        node = self.add(INPUT, shape=(), dtype=FLOAT64)
        self.hosts[node] = host
        return node

    def check(
        self, condition: TensorBase, failure: Callable[..., Error], evidence: Sequence[TensorBase]
    ) -> None:
        operands = [*map(self.read, (condition, *evidence)), *self.writes.values()]
        self.add(CHECK, *operands, number=len(self.failures), pending=tuple(self.writes))
        self.failures.append(failure)

    def graph(self, outputs: Sequence[Node]) -> Graph:
        """Its inputs are the arguments, then the fields, then what the host computes."""
        inputs = [*self.arguments, *self.fields, *self.hosts]
        return Graph(list(self._nodes), inputs, outputs, self.writes).pruned()
