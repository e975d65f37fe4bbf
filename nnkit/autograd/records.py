"""An op is a primitive with gradient rules; a record is what one call of it leaves for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any, TypeAlias

from nnkit.autograd.base import Source, Storage, TensorBase
from nnkit.graph.dtypes import DType
from nnkit.graph.primitives import Primitive, Shape

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor

Rule: TypeAlias = Callable[..., "Tensor"]
Edge: TypeAlias = tuple[int, Source, Shape, DType]  # an operand that wants a gradient

_OPERANDS = {"x": 0, "y": 1, "z": 2}
_clock = count()


class Op:
    """A primitive and a gradient rule per operand, with None where there is no gradient.

    A rule takes the result's gradient and then names what else it needs: the operands `x`, `y` and
    `z`, the result `out`, its own operand's `position` or `operand_shape`, or a parameter of the
    primitive. Only named values are kept alive. The last rule serves any further operands.
    The backward pass undoes broadcasting and casts, so rules need not.
    """

    __slots__ = ("keeps_operands", "keeps_result", "needs", "primitive", "rules")

    def __init__(self, primitive: Primitive, *rules: Rule | None) -> None:
        self.primitive, self.rules = primitive, rules
        self.needs = [
            rule.__code__.co_varnames[1 : rule.__code__.co_argcount] if rule else ()
            for rule in rules
        ]
        needed = {name for names in self.needs for name in names}
        self.keeps_operands = not needed.isdisjoint(_OPERANDS)
        self.keeps_result = "out" in needed


class Record:
    """One step of a forward pass. `obstacle` says why gradients cannot cross it, if they cannot."""

    __slots__ = ("edges", "obstacle", "time")

    def __init__(self, edges: Sequence[Edge] = (), obstacle: str | None = None) -> None:
        self.edges, self.obstacle = edges, obstacle
        self.time = next(_clock)

    def pull(self, gradient: Tensor, edge: Edge) -> Tensor:
        """The gradient of one operand, given that of the result."""
        raise NotImplementedError

    def release(self) -> None:
        self.edges = ()
        self.obstacle = (
            "an earlier backward pass freed this graph; give that pass retain_graph=True"
        )


class OpRecord(Record):
    """Holds storage, not tensors: a field may be assigned before the backward pass reads it."""

    __slots__ = ("op", "operands", "params", "result")

    def __init__(
        self,
        op: Op,
        edges: Sequence[Edge],
        operands: Sequence[Storage],
        result: Storage,
        params: dict[str, Any],
    ) -> None:
        self.edges, self.obstacle, self.time = edges, None, next(_clock)
        self.op, self.params = op, params
        self.operands = operands if op.keeps_operands else ()
        self.result = result if op.keeps_result else None

    def pull(self, gradient: Tensor, edge: Edge) -> Tensor:
        which = min(edge[0], len(self.op.rules) - 1)
        rule = self.op.rules[which]
        assert rule is not None
        return rule(gradient, *[self._recall(name, edge) for name in self.op.needs[which]])

    def _recall(self, name: str, edge: Edge) -> object:
        if name in _OPERANDS:
            position = _OPERANDS[name]
            for other in self.edges:
                if other[0] == position:
                    return TensorBase.wrap(self.operands[position], other[1])
            return TensorBase.wrap(self.operands[position])
        if name == "out":
            return TensorBase.wrap(self.result, self)
        if name == "operand_shape":
            return edge[2]
        return edge[0] if name == "position" else self.params[name]

    def release(self) -> None:
        super().release()
        self.operands, self.result = (), None


class FunctionRecord(Record):
    """A step that is no primitive, whose one operand's gradient comes from `backward`."""

    __slots__ = ("backward",)

    def __init__(self, operand: TensorBase, backward: Callable[[Tensor], Tensor]) -> None:
        super().__init__([(0, source_of(operand), operand.shape, operand.dtype)])
        self.backward = backward

    def pull(self, gradient: Tensor, edge: Edge) -> Tensor:
        return self.backward(gradient)


def source_of(tensor: TensorBase) -> Source:
    return tensor if tensor._source is None else tensor._source
