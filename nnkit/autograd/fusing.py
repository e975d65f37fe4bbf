"""`@fused`: on large tensors, a composite op runs as generated kernels, forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, ParamSpec

import numpy as np

from nnkit.autograd.base import TensorBase
from nnkit.autograd.dispatch import attach
from nnkit.autograd.engine import history, propagate
from nnkit.autograd.modes import modes, recording
from nnkit.autograd.native import Plain, run_natively
from nnkit.autograd.operands import as_plain
from nnkit.autograd.ops.shapes import broadcast_to, reshape_to
from nnkit.autograd.records import Record, source_of
from nnkit.backends.cpu.large import LARGE

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor

P = ParamSpec("P")


def fused(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """For a pure function that reads no tensor's value, and calls `as_tensor` on what is plain.

    The backward pass keeps only the arguments, and computes what it needs from them again.
    """

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        for argument in args:
            data = getattr(argument, "_data", argument)
            if type(data) is np.ndarray and data.size >= LARGE:
                return _Call(function, args, kwargs).run()
        return function(*args, **kwargs)

    return wrapper


class _Call:
    """One call, as a function of the tensors and arrays among its arguments."""

    def __init__(
        self, function: Callable[..., Tensor], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self.function, self.names = function, tuple(kwargs)
        self.arguments = [*args, *kwargs.values()]

    def __call__(self, *arguments: Any) -> list[Tensor]:
        split = len(arguments) - len(self.names)
        named = dict(zip(self.names, arguments[split:], strict=True))
        return [self.function(*arguments[:split], **named)]

    def run(self) -> Tensor:
        given = self.arguments
        tracked = modes.recording and any(getattr(x, "_tracked", False) for x in given)
        arguments = [
            Plain(as_plain(x).astype(x.dtype.newbyteorder("="), copy=tracked))
            if type(x) is np.ndarray
            else x
            for x in given
        ]
        results = run_natively(self, (self.function, self.names), arguments)
        if results is None:
            return self(*given)[0]
        if not tracked:
            return results[0]
        tensors = [x for x in arguments if isinstance(x, TensorBase)]
        self.arguments = [_Place(x.is_plain) if isinstance(x, TensorBase) else x for x in arguments]
        return attach(self.function.__name__, self._forward, self._backward, tensors, results[0])

    def _forward(self, *tensors: Tensor) -> Tensor:
        return self(*self._filled(tensors))[0]

    def _filled(self, tensors: Sequence[Tensor]) -> list[Any]:
        rest = iter(tensors)
        return [x.fill(next(rest)) if isinstance(x, _Place) else x for x in self.arguments]

    def _backward(self, record: Record, gradient: Tensor, wanted: tuple[int, ...]) -> list[Tensor]:
        places = [n for n, x in enumerate(self.arguments) if isinstance(x, _Place)]
        arguments = [gradient, *self._filled([record.operand(n) for n in range(len(places))])]
        positions = tuple(places[n] for n in wanted)
        pull = partial(self._pull, positions)
        identity = self.function, self.names, positions
        results = None if modes.recording else run_natively(pull, identity, arguments)
        return pull(*arguments) if results is None else results

    def _pull(self, positions: tuple[int, ...], gradient: Tensor, *given: Any) -> list[Tensor]:
        create_graph, arguments = modes.recording, list(given)
        with recording(True):
            for position in positions:  # a new identity each, even for a tensor passed twice
                x = given[position]
                x = x if create_graph else TensorBase.wrap(x._data, Record())
                arguments[position] = reshape_to(x, x.shape)
            (y,) = self(*arguments)
        wanted = [id(source_of(arguments[position])) for position in positions]
        found = propagate(y, gradient, history(y)[0], wanted, create_graph, create_graph)
        return [
            found[key] if key in found else broadcast_to(0.0, given[position].shape)
            for key, position in zip(wanted, positions, strict=True)
        ]


class _Place:
    """Where a tensor goes among the arguments, once the record is what holds it."""

    def __init__(self, is_plain: bool) -> None:
        self.is_plain = is_plain

    def fill(self, tensor: Tensor) -> TensorBase:
        return Plain(tensor._data) if self.is_plain else tensor
