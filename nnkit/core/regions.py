"""Regions: the part of a program that `vmap` or `scan` traces once, to run it for many items.

A region's tape is recorded as usual, on one item's stand-ins. Its backward pass enters the region
again and adds to its graph, so gradient rules never see more than one item.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from nnkit.core.dispatch import check, read
from nnkit.core.modes import modes, tracing, watched_by, within
from nnkit.core.storage import Quantized, TensorBase, dense
from nnkit.core.tape import TapeNode
from nnkit.core.tracing import Trace
from nnkit.errors import CompileError, Error
from nnkit.graph.ir import BOUND, CHECK, INPUT, Node, Target
from nnkit.graph.primitives import Primitive, Shape, reshape
from nnkit.graph.sizes import Symbols

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor
    from nnkit.autograd.variable import Variable


class Region(Trace):
    """Whatever it reads from outside becomes an input, and is kept in `captured`."""

    def __init__(self, name: str, target: Target) -> None:
        outer = modes.trace
        super().__init__(
            outer.symbols if outer else Symbols(), target, outer.proxy if outer else None
        )
        self.name, self.outer, self.since = name, outer, TapeNode().time
        self.captured: dict[Node, Tensor] = {}
        self.checks: list[Node] = []  # since it was last entered
        if outer:
            self.failures, self.endings, self.examples = (
                outer.failures,
                outer.endings,
                outer.examples,
            )
            self.afterwards, self.modules = outer.afterwards, outer.modules

    @contextmanager
    def entered(self) -> Iterator[None]:
        self.outer, self.checks, self.writes = modes.trace, [], {}
        with tracing(self), watched_by():
            yield
        if self.outer:
            self.outer.has_unsure_views |= self.has_unsure_views

    def finish(self) -> None:
        """Does what a compiled function would at its end, unless there is one around."""
        for action in () if self.outer else [*self.endings, *self.afterwards]:
            action()
        if not self.outer:
            self.endings, self.afterwards = [], []

    def stand_in(self, shape: Shape, like: Tensor, tracked: bool = False) -> Tensor:
        tensor = TensorBase.wrap(self.add_on(like.device, INPUT, shape=shape, dtype=like.dtype))
        tensor._tracked = tracked and modes.grad_enabled and like.is_floating
        return tensor

    def holds(self, value: object) -> bool:
        data = getattr(value, "_data", None)
        return type(data) is Node and data in self._nodes

    def read(self, tensor: TensorBase) -> Node:
        data = tensor._data
        if type(data) is Node and data in self._nodes:
            return data
        if type(data) is Quantized:
            return self.read(dense(tensor))
        if type(data) is np.ndarray and not (tensor.is_mutable or data.shape):
            return super().read(tensor)  # a number, which passes may fold
        node = self._input_for(tensor)
        return self.writes.get(node, node)

    def _input_for(self, tensor: Any) -> Node:
        key = id(tensor if tensor.is_mutable else tensor._data)
        return self._capture(key, tensor, lambda: read(tensor))

    def read_part(self, field: Any, part: str) -> Node:
        outer = self.outer

        def storage() -> Any:
            return outer.read_part(field, part) if outer else getattr(field._data, part)

        return self._capture((id(field), part), field, storage)

    def _capture(self, key: object, tensor: Any, storage: Callable[[], Any]) -> Node:
        if key not in self._field_inputs:
            with within(self.outer):
                value = TensorBase.wrap(storage())
            node = self._field_inputs[key] = self.stand_in(value.shape, value)._data
            self.captured[node], self.fields[node] = value, tensor  # which keeps its id unique
        return self._field_inputs[key]

    def write(self, field: Variable, value: Node) -> None:
        if self.holds(field):  # a stand-in of `nn.call`
            field._data = value
        else:
            self.writes[self._input_for(field)] = value

    def add(self, primitive: Primitive, *operands: Node, **params: Any) -> Node:
        """With short cuts, since an uncompiled call traces its region each time."""
        if primitive is reshape and operands[0].shape is params["shape"]:
            return operands[0]  # it is there only to have a tape node of its own
        if self.gpu or self.outer:
            return super().add(primitive, *operands, **params)
        self._nodes[node := Node(primitive, *operands, **params)] = None
        return node

    def add_on(self, device: str, primitive: Primitive, *operands: Node, **params: Any) -> Node:
        if primitive is BOUND and self.outer:  # a loop's body has no symbolic numbers
            return self.read(TensorBase.wrap(self.outer.add_on(device, BOUND, **params)))
        return super().add_on(device, primitive, *operands, **params)

    def placed(self, node: Node, device: str) -> Node:
        if device != "cpu":
            node.device = self.gpu = device
        return node

    def check(
        self, condition: TensorBase, failure: Callable[..., Error], evidence: Sequence[TensorBase]
    ) -> None:
        operands = map(self.read, (condition, *evidence))
        self.checks.append(
            self.add_on("cpu", CHECK, *operands, number=len(self.failures), pending=0)
        )
        self.failures.append(failure)

    def from_host(self, compute: Callable[[Any], float], argument: TensorBase) -> NoReturn:
        raise CompileError(f"a schedule cannot be called inside {self.name}; call it outside")


def check_each(conditions: Tensor, failure: Callable[..., Error], *evidence: Tensor) -> None:
    """`check` for each item along the first axis. The first that fails gives the error."""

    def first_failure(held: Any, *stacks: Any) -> Error:
        return failure(*(x[held.argmin(), ...] for x in stacks))

    check(conditions.all(), first_failure, conditions, *evidence)
