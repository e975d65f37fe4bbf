"""Runs one primitive on large arrays through its kernel, and so on every core."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from nnkit.backends.allocation import Workspace
from nnkit.backends.devices import kernels_allowed
from nnkit.backends.numpy_ops import Cpu
from nnkit.backends.plans import Owner
from nnkit.graph import primitives
from nnkit.graph.bodies import EACH, SCAN
from nnkit.graph.dtypes import DType
from nnkit.graph.ir import INPUT, Graph, Node
from nnkit.graph.primitives import Array, Kind, Primitive, Shape
from nnkit.interrupts import imported

if TYPE_CHECKING:
    from nnkit.backends.cpu.plan import Plan

# The elements from which kernels repay the milliseconds that each new shape takes to plan.
LARGE = 1 << 17  # for one primitive
FUSED = LARGE // 8  # for several passes, or a primitive that takes NumPy long for each element
HEAVY = LARGE // 128  # for windows, channels and loops
MOST_PLANS = 2048
WORKSPACE = Workspace()
_SLOW_IN_NUMPY = (
    primitives.matmul,  # which would also start a second pool of threads
    primitives.sparse_matmul,
    primitives.sparse_outer,
    primitives.scatter_add,
)


def large_from(primitive: Primitive) -> float:
    """The size of an operand from which the primitive's kernel is used."""
    if primitive is EACH or primitive is SCAN:
        return 0
    if primitive.kind is Kind.VIEW or primitive is primitives.argsort:
        return float("inf")
    return FUSED if primitive in _SLOW_IN_NUMPY else LARGE


def layout_key(array: Array) -> tuple[Shape, DType, Shape]:
    return array.shape, array.dtype, array.strides


def input_like(array: Array) -> Node:
    return input_for(*layout_key(array))


def input_for(shape: Shape, dtype: DType, strides: Shape) -> Node:
    steps = tuple(stride // dtype.itemsize for stride in strides)
    return Node(INPUT, shape=shape, dtype=dtype, strides=steps)


class Keyed:
    """Carries a value into a cache that knows it only by `key`."""

    __slots__ = ("key", "value")

    def __init__(self, key: object, value: Any) -> None:
        self.key, self.value = key, value

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: Any) -> bool:
        return bool(self.key == other.key)


def pure_plan(graph: Graph, failures: Sequence[Callable[..., Exception]] = ()) -> "Plan":
    """The plan of a graph that writes no input."""
    return _new_plan(graph, Owner(failures))


def unguarded_plan(graph: Graph) -> "Plan":
    """The plan of a graph with no checks, whose caller sees to it that no input is shared."""
    return _new_plan(graph, Owner(failures=(), checks_sharing=True))


def _new_plan(graph: Graph, owner: Owner) -> "Plan":
    plan: Plan = imported("nnkit.backends.cpu.plan").Plan(graph, WORKSPACE, owner)  # and LLVM
    return plan


@lru_cache(MOST_PLANS)
def _plan(
    primitive: Primitive, params: Keyed, *layouts: tuple[Shape, DType, Shape]
) -> "Plan | None":
    inputs = [input_for(*layout) for layout in layouts]
    if primitive is primitives.smallest and params.value["count"] == inputs[0].shape[-1]:
        return None
    node = Node(primitive, *inputs, **params.value)
    return pure_plan(Graph([*inputs, node], inputs, [node], {}))


class LargeCpu(Cpu):
    def run(self, primitive: Primitive, arrays: Sequence[Array], params: dict[str, Any]) -> Array:
        if kernels_allowed():
            plan = _plan(primitive, Keyed(repr(params), params), *map(layout_key, arrays))
            if plan is not None:
                return plan.run(list(arrays))[0]
        return super().run(primitive, arrays, params)


LARGE_CPU = LargeCpu()
