"""One call of a composite op, seen as a function of the tensors among its arguments."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nnkit.autograd.base import TensorBase
from nnkit.autograd.engine import history, propagate
from nnkit.autograd.modes import modes, recording
from nnkit.autograd.native import Plain
from nnkit.autograd.operands import from_plain
from nnkit.autograd.records import Record, source_of
from nnkit.autograd.views import reshape_to, spread_to
from nnkit.errors import hints

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor


def _aliased(arguments: Sequence[Any]) -> list[Any]:
    """Gives each tensor that records an identity of its own, the first tensor last.

    Its gradient is then summed inside the op before it joins any other, and in the same order as
    when the op is one step. So every way of running the op on NumPy gives the same bits.
    """
    aliases = [
        reshape_to(x, x._data.shape) if getattr(x, "_tracked", False) else x
        for x in arguments[::-1]
    ]
    return aliases[::-1]


def isolated(
    function: Callable[..., Tensor], args: Sequence[Any], kwargs: dict[str, Any]
) -> Tensor:
    """Calls `function`, op by op."""
    arguments = [*args, *kwargs.values()]
    return _call(function, _aliased(arguments) if modes.recording else arguments, kwargs)


def _call(
    function: Callable[..., Tensor], arguments: Sequence[Any], names: Collection[str]
) -> Tensor:
    """Passes the last of `arguments` by `names`, and the others by position."""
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


class _Place(NamedTuple):
    is_plain: bool


class Composite:
    """It keeps the settings. The tensors are for a record to hold, and to release."""

    def __init__(
        self, function: Callable[..., Tensor], names: tuple[str, ...], arguments: Sequence[Any]
    ) -> None:
        self.function, self.name, self.names = function, function.__name__, names
        self._template = [
            _Place(x.is_plain) if isinstance(x, TensorBase) else _own(x) for x in arguments
        ]
        self._places = [n for n, x in enumerate(arguments) if isinstance(x, TensorBase)]

    def forward(self, *arguments: Any) -> list[Tensor]:
        return [_call(self.function, arguments, self.names)]

    def arguments(self, tensors: Sequence[TensorBase]) -> list[Any]:
        arguments = list(self._template)
        for place, tensor in zip(self._places, tensors, strict=True):
            arguments[place] = Plain(tensor._data) if arguments[place].is_plain else tensor
        return arguments

    def redo(self, *tensors: Tensor) -> Tensor:
        return self.forward(*self.arguments(tensors))[0]

    def differentiable(
        self, wanted: Sequence[int], given: Sequence[Any], create_graph: bool
    ) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
        """The result, and a function from its gradient to those of the `wanted` tensors."""
        arguments, places = list(given), [self._places[n] for n in wanted]
        for place in () if create_graph else places:
            arguments[place] = TensorBase.wrap(given[place]._data, Record())
        with recording(True):
            arguments = _aliased(arguments)
            (y,) = self.forward(*arguments)

        def pull(gradient: Tensor) -> list[Tensor]:
            inputs = [arguments[place] for place in places]
            keys = [id(source_of(x)) for x in inputs]
            found = propagate(y, gradient, history(y)[0], keys, create_graph, create_graph)
            return [
                found[key] if key in found else spread_to(from_plain(0, x.dtype, x.device), x.shape)
                for key, x in zip(keys, inputs, strict=True)
            ]

        return y, pull

    def gradients(self, wanted: Sequence[int], gradient: Tensor, *given: Any) -> list[Tensor]:
        return self.differentiable(wanted, given, modes.recording)[1](gradient)

    def operands(self, record: Record) -> list[Any]:
        return self.arguments([record.operand(n) for n in range(len(self._places))])

    def pull(self, record: Record, gradient: Tensor, wanted: Sequence[int]) -> list[Tensor]:
        return self.gradients(wanted, gradient, *self.operands(record))


def is_plain_pull(gradient: Tensor) -> bool:
    """Whether nothing needs to see the single ops of a step of the backward pass."""
    return type(gradient._data) is np.ndarray and not modes.recording and modes.trace is None


def gradients_of(
    function: Callable[..., Tensor], wanted: Sequence[int], gradient: Tensor, *operands: Tensor
) -> list[Tensor]:
    """Runs `function` again, and pulls its result's gradient back to the `wanted` operands."""
    return Composite(lambda *xs: function(*xs), (), operands).gradients(wanted, gradient, *operands)
