"""`@fused`: a composite op runs as one step, forward and backward, instead of op by op.

On large tensors that step is generated kernels. On small ones it is a script of NumPy calls, once
the same call has come often enough to pay for tracing it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import wraps
from math import inf
from typing import TYPE_CHECKING, Any, ParamSpec

import numpy as np

from nnkit.backends.devices import kernels_allowed
from nnkit.backends.large import FUSED, HEAVY
from nnkit.core.arguments import describe
from nnkit.core.composite import Composite, op_by_op
from nnkit.core.dispatch import custom_vjp
from nnkit.core.modes import modes
from nnkit.core.planned import Planned, make_plans
from nnkit.core.scripting import Script, ScriptTrace, make_script
from nnkit.core.storage import TensorBase
from nnkit.core.tape import TapeNode
from nnkit.core.tracing import Untraceable

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor

P = ParamSpec("P")

CALLS_BEFORE_SCRIPTING = 16
_MOST_REMEMBERED = 512  # kinds of call, for each op


def fused(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """For a pure function that reads no tensor's value, and calls `as_tensor` on what is plain."""
    return CompositeOp(function, large_from=FUSED).as_function()


def heavy(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """`fused` for an op on windows or channels: NumPy is so slow there that kernels pay early."""
    return CompositeOp(function, large_from=HEAVY).as_function()


def scripted(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """`fused` with no kernels of its own: for an op of one pass, whose gradient is a view."""
    return CompositeOp(function, large_from=inf).as_function()


class CompositeOp:
    """Chooses the way that each kind of call runs. None stands for op by op."""

    def __init__(self, function: Callable[..., Tensor], large_from: float) -> None:
        self._function, self.large_from = function, large_from
        self.ways: dict[object, Planned | Script | None] = {}
        self._calls: Counter[object] = Counter()

    def as_function(self) -> Callable[..., Tensor]:
        """A plain function, which is quicker to call than an object, and can be a method."""

        @wraps(self._function)
        def op(*args: Any, **kwargs: Any) -> Tensor:
            arguments = (*args, *kwargs.values()) if kwargs else args
            if modes.trace is not None or modes.watchers:  # they must see each of its operations
                if type(modes.trace) is ScriptTrace and self._is_large(arguments):
                    raise Untraceable("a part of it takes kernels")
            elif call := describe(arguments, [modes.grad_enabled, *kwargs]):
                key, tensors, arrays = call
                way = self.ways.get(key) or self._choose(key, arguments, tuple(kwargs), tensors)
                if type(way) is Script or (way is not None and kernels_allowed()):
                    return way.run(tensors, arrays)
            return op_by_op(self._function, arguments, kwargs)

        return op

    def _is_large(self, arguments: Sequence[Any]) -> bool:
        sizes = [x.size for x in arguments if isinstance(x, TensorBase | np.ndarray)]
        return max(sizes, default=0) >= self.large_from

    def _choose(
        self,
        key: object,
        arguments: Sequence[Any],
        names: tuple[str, ...],
        tensors: Sequence[TensorBase],
    ) -> Planned | Script | None:
        if key in self.ways:
            return self.ways.get(key)
        if len(self._calls) >= _MOST_REMEMBERED:
            self._calls.clear()
            self.ways.clear()
        self._calls[key] += 1
        is_large = self._is_large(tensors)
        if not (is_large or self._calls[key] > CALLS_BEFORE_SCRIPTING) or not kernels_allowed():
            return None
        composite = Composite(self._function, names, arguments)
        way = self.ways[key] = (make_plans if is_large else make_script)(composite, tensors)
        return way


def from_result(
    name: str,
    forward: Callable[..., Tensor],
    backward: Callable[..., Tensor],
    x: Tensor,
    *settings: Any,
) -> Tensor:
    """`forward(x, *settings)`, with the gradient `backward(g, out, *settings)`."""

    def vjp(node: TapeNode, gradient: Tensor, wanted: Sequence[int]) -> list[Tensor]:
        return [backward(gradient, TensorBase.wrap(node.result, node), *settings)]

    result = custom_vjp(
        name, lambda x: forward(x, *settings), vjp, [x], forward(x.detach(), *settings)
    )
    if isinstance(result._source, TapeNode):
        result._source.operands = ()
    return result
