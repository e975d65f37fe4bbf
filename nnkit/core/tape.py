"""The tape. An op is a primitive with gradient rules, and each call leaves them a tape node."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from nnkit.core import cache
from nnkit.core.modes import modes
from nnkit.core.storage import Source, Storage, TensorBase
from nnkit.graph.dtypes import DType
from nnkit.graph.primitives import BasicKey, Primitive, Shape, broadcast_axes

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor
    from nnkit.ops.row_sparse import RowSparseGradient

Cotangent: TypeAlias = (
    "Tensor | SliceGradient | RowSparseGradient"  # what a tape node adds to an operand's gradient
)
Rule: TypeAlias = Callable[..., Cotangent]
Edge: TypeAlias = tuple[int, Source, Shape, DType]  # an operand that wants a gradient
# From a tape node, its result's gradient and some positions, the gradients of the operands there.
VJP: TypeAlias = Callable[["TapeNode", "Tensor", Sequence[int]], Sequence[Cotangent]]

_OPERANDS = {"x": 0, "y": 1, "z": 2}
_clock = count()


class SliceGradient(NamedTuple):
    """A gradient that is zero outside one slice. Many of them add up in a single pass."""

    values: Tensor
    key: BasicKey


class Op:
    """A primitive and a gradient rule per operand, with None where there is no gradient.

    A rule takes the result's gradient and then names what else it needs: the operands `x`, `y` and
    `z`, the result `out`, its own operand's `position` or `operand_shape`, or a parameter of the
    primitive. Only named values are kept alive. The last rule serves any further operands.
    The backward pass undoes broadcasting and casts, so rules need not.
    """

    __slots__ = ("keeps_operands", "keeps_result", "needs", "primitive", "rules", "threshold")

    def __init__(self, primitive: Primitive, *rules: Rule | None) -> None:
        self.primitive, self.rules, self.threshold = primitive, rules, cache.threshold_of(primitive)
        self.needs = [
            rule.__code__.co_varnames[1 : rule.__code__.co_argcount] if rule else ()
            for rule in rules
        ]
        needed = {name for names in self.needs for name in names}
        self.keeps_operands = not needed.isdisjoint(_OPERANDS)
        self.keeps_result = "out" in needed


class TapeNode:
    """One step of a forward pass. `obstacle` says why gradients cannot cross it, if they cannot.

    It holds storage, not tensors: a field may be assigned before the backward pass reads it.
    `restore`, if there is one, must be called first, to compute that storage again.
    """

    __slots__ = ("__weakref__", "edges", "obstacle", "operands", "restore", "result", "time")

    name = "a step"

    def __init__(
        self,
        edges: Sequence[Edge] = (),
        operands: Sequence[Storage] = (),
        result: Storage = None,
        obstacle: str | None = None,
    ) -> None:
        self.edges, self.operands, self.result, self.obstacle = edges, operands, result, obstacle
        self.restore: Callable[[], None] | None = None
        self.time = next(_clock)

    def vjp(self, gradient: Tensor, edges: Sequence[Edge]) -> Sequence[Cotangent]:
        """The gradients of some operands, given that of the result."""
        raise NotImplementedError

    def operand(self, position: int) -> Tensor:
        for edge in self.edges:
            if edge[0] == position:
                return TensorBase.wrap(self.operands[position], edge[1])
        return TensorBase.wrap(self.operands[position])

    def all_operands(self) -> list[Tensor]:
        return [self.operand(position) for position in range(len(self.operands))]

    def release(self) -> None:
        self.edges = self.operands = ()
        self.result = self.restore = None
        self.obstacle = (
            "an earlier backward pass freed this graph; give that pass retain_graph=True"
        )


class OpTapeNode(TapeNode):
    __slots__ = ("is_large", "op", "params")

    def __init__(
        self,
        op: Op,
        edges: Sequence[Edge],
        operands: Sequence[Storage],
        result: Storage,
        params: dict[str, Any],
        is_large: bool,
    ) -> None:
        self.edges, self.obstacle, self.restore, self.time = edges, None, None, next(_clock)
        self.op, self.params, self.is_large = op, params, is_large
        self.operands = operands if op.keeps_operands else ()
        self.result = result if op.keeps_result else None

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.op.primitive.name

    def vjp(self, gradient: Tensor, edges: Sequence[Edge]) -> Sequence[Cotangent]:
        rules, cotangents = self.op.rules, []
        for edge in edges:
            which = edge[0] if edge[0] < len(rules) else -1
            rule: Any = rules[which]
            arguments: list[Any] = [gradient]
            for name in self.op.needs[which]:
                arguments.append(self._recall(name, edge))
            if self.is_large and not modes.grad_enabled:
                cotangents.append(cache.run(_summing(rule), edge[2], *arguments)[0])
            else:
                cotangents.append(rule(*arguments))
        return cotangents

    def _recall(self, name: str, edge: Edge) -> object:
        if name in _OPERANDS:
            return self.operand(_OPERANDS[name])
        if name == "out":
            return TensorBase.wrap(self.result, self)
        if name == "operand_shape":
            return edge[2]
        return edge[0] if name == "position" else self.params[name]


@functools.cache
def _summing(rule: Rule) -> cache.Function:
    """Fuses a rule with the sum that undoes broadcasting."""

    @functools.wraps(rule)
    def summed(shape: Shape, *arguments: Any) -> list[Any]:
        cotangent = rule(*arguments)
        axes = broadcast_axes(shape, cotangent.shape) if isinstance(cotangent, TensorBase) else ()
        return [cotangent.sum(axes, keepdims=True) if axes else cotangent]  # type: ignore[union-attr]

    return summed


class CustomTapeNode(TapeNode):
    """A step that is no primitive.

    `forward(*operands)` gives its result again, and is None if that might then be another.
    """

    __slots__ = ("backward", "forward", "name")

    def __init__(
        self,
        name: str,
        forward: Callable[..., Tensor] | None,
        backward: VJP,
        edges: Sequence[Edge],
        operands: Sequence[Storage],
        result: Storage,
    ) -> None:
        self.edges, self.obstacle, self.restore, self.time = edges, None, None, next(_clock)
        self.operands, self.result = operands, result
        self.name, self.forward, self.backward = name, forward, backward

    def vjp(self, gradient: Tensor, edges: Sequence[Edge]) -> Sequence[Cotangent]:
        return self.backward(self, gradient, [edge[0] for edge in edges])


def source_of(tensor: TensorBase) -> Source:
    return tensor if tensor._source is None else tensor._source


def edges_of(operands: Sequence[TensorBase]) -> list[Edge]:
    edges: list[Edge] = []
    position = 0
    for operand in operands:
        if operand._tracked:
            data, source = operand._data, operand._source
            edges.append((position, operand if source is None else source, data.shape, data.dtype))
        position += 1  # noqa: SIM113 (every op passes here, and `enumerate` is slower)
    return edges
