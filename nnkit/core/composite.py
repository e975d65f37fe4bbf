"""One call of a composite op, seen as a function of the tensors among its arguments."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nnkit.backends.large import input_like
from nnkit.core.arguments import Plain
from nnkit.core.backpropagation import history, propagate
from nnkit.core.modes import modes, set_grad_enabled, tracing
from nnkit.core.promotion import from_data
from nnkit.core.storage import Storage, TensorBase
from nnkit.core.tape import VJP, CustomTapeNode, TapeNode, source_of
from nnkit.core.tracing import Trace, Untraceable
from nnkit.core.views import broadcast_unchecked, reshape_unchecked
from nnkit.errors import hints

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor


def _aliased(arguments: Sequence[Any]) -> list[Any]:
    """Gives each tensor that records an identity of its own, the first tensor last.

    Its gradient is then summed inside the op before it joins any other, and in the same order as
    when the op is one step. So every way of running the op on NumPy gives the same bits.
    """
    aliases = [
        reshape_unchecked(x, x._data.shape) if getattr(x, "_tracked", False) else x
        for x in arguments[::-1]
    ]
    return aliases[::-1]


def op_by_op(
    function: Callable[..., Tensor], arguments: Sequence[Any], names: Collection[str]
) -> Tensor:
    """Passes the last of `arguments` by `names`, and the others by position."""
    if modes.grad_enabled:
        arguments = _aliased(arguments)
    return _call(function, arguments, names)


def _call(
    function: Callable[..., Tensor], arguments: Sequence[Any], names: Collection[str]
) -> Tensor:
    split = len(arguments) - len(names)
    named = dict(zip(names, arguments[split:], strict=True)) if names else {}
    try:
        return function(*arguments[:split], **named)
    except TypeError as error:
        hints.explain(error)
        raise


def _own(setting: Any) -> Any:
    """The caller may change a list afterwards."""
    return type(setting)(map(_own, setting)) if type(setting) in (list, tuple) else setting


class Composite:
    """It keeps the settings. The tensors are for a record to hold, and to release."""

    def __init__(
        self, function: Callable[..., Tensor], names: tuple[str, ...], arguments: Sequence[Any]
    ) -> None:
        self._function, self._names = function, names
        # For the place of each tensor among the arguments, whether it is a NumPy array.
        self._is_weak = {
            place: getattr(x, "is_weak", True)
            for place, x in enumerate(arguments)
            if isinstance(x, TensorBase | np.ndarray)
        }
        self._settings = [None if n in self._is_weak else _own(x) for n, x in enumerate(arguments)]

    def call(self, tensors: Sequence[TensorBase]) -> Tensor:
        arguments = list(self._settings)
        for (place, is_weak), tensor in zip(self._is_weak.items(), tensors, strict=True):
            arguments[place] = Plain._holding(tensor._data) if is_weak else tensor
        return _call(self._function, arguments, self._names)

    def traced(self, trace: Trace, tensors: Sequence[TensorBase]) -> Differentiable | None:
        """The call on stand-ins, or None if only op by op can give its result or its error."""
        tracked = [n for n, x in enumerate(tensors) if x._tracked and modes.grad_enabled]
        stand_ins = [TensorBase.wrap(trace.argument(input_like(x._data))) for x in tensors]
        try:
            with tracing(trace):
                return Differentiable(self, tracked, stand_ins, create_graph=False)
        except (Exception, Untraceable):  # as when an array or a tensor is used as a setting
            return None

    def as_one_step(
        self,
        result: Storage,
        vjp: VJP,
        tensors: Sequence[TensorBase],
        arrays: Sequence[Storage],
        reached: Sequence[int],
    ) -> Tensor:
        """Records a result whose gradient reaches the tensors at those positions."""
        edges = []
        for position in reached:
            array = arrays[position]
            edges.append((position, source_of(tensors[position]), array.shape, array.dtype))
        node = CustomTapeNode(self._function.__name__, None, vjp, edges, arrays, None)
        return TensorBase.wrap(result, node)

    def gradients(self, wanted: Sequence[int], gradient: Tensor, *tensors: Tensor) -> list[Tensor]:
        return Differentiable(self, wanted, tensors, modes.grad_enabled).vjp(gradient, wanted)

    def vjp(self, node: TapeNode, gradient: Tensor, wanted: Sequence[int]) -> list[Tensor]:
        return self.gradients(wanted, gradient, *node.all_operands())


class Differentiable:
    """A call, op by op, that is differentiated apart from the backward pass around it."""

    def __init__(
        self,
        composite: Composite,
        wanted: Sequence[int],
        tensors: Sequence[Tensor],
        create_graph: bool,
    ) -> None:
        self._wanted, self._create_graph = wanted, create_graph
        self._starts = list(tensors)
        for position in () if create_graph else wanted:
            self._starts[position] = TensorBase.wrap(tensors[position]._data)
            self._starts[position]._tracked = True
        with set_grad_enabled(bool(wanted)):
            self._aliases = _aliased(self._starts)
            self.result = composite.call(self._aliases)

    def reached(self) -> list[int]:
        """The positions of the tensors that get a gradient, in the order that a search finds them.

        Any other must get none, not zeros: an optimizer would decay it.
        """
        positions = {id(self._starts[position]): position for position in self._wanted}
        leaves = history(self.result)[1] if self.result._tracked else []
        return [positions[id(leaf)] for leaf in leaves]

    def vjp(self, gradient: Tensor, positions: Sequence[int]) -> list[Tensor]:
        """The gradients of some of the wanted tensors, given that of the result."""
        y, inputs = self.result, [self._aliases[position] for position in positions]
        keys, keeps = [id(source_of(x)) for x in inputs], self._create_graph
        found = propagate(y, gradient, history(y)[0], keys, keeps, keeps)
        return [
            found[key]
            if key in found
            else broadcast_unchecked(from_data(0, x.dtype, x.device), x.shape)
            for key, x in zip(keys, inputs, strict=True)
        ]


def is_first_order(gradient: Tensor) -> bool:
    """Whether nothing needs to see the single ops of a step of the backward pass."""
    return type(gradient._data) is np.ndarray and not modes.grad_enabled and modes.trace is None


def gradients_of(
    function: Callable[..., Tensor], wanted: Sequence[int], gradient: Tensor, *operands: Tensor
) -> list[Tensor]:
    """Runs `function` again, and pulls its result's gradient back to the `wanted` operands."""
    return Composite(function, (), operands).gradients(wanted, gradient, *operands)
