"""`@fused`: a composite op runs as one step, forward and backward, instead of op by op.

On large tensors that step is generated kernels. On small ones it is a script of NumPy calls, once
the same call has come often enough to pay for tracing it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, ParamSpec

import numpy as np

from nnkit.autograd.base import TensorBase
from nnkit.autograd.composite import Composite, isolated
from nnkit.autograd.dispatch import attach
from nnkit.autograd.modes import modes
from nnkit.autograd.native import SIMPLE_SETTINGS, Plain, setting_key
from nnkit.autograd.operands import as_plain
from nnkit.autograd.planned import Planned, make_plans
from nnkit.autograd.records import Record
from nnkit.autograd.scripting import Script, ScriptTrace, make_script
from nnkit.autograd.tracing import Untraceable
from nnkit.backends.cpu import large
from nnkit.backends.cpu.large import kernels_allowed

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor

P = ParamSpec("P")

CALLS_BEFORE_SCRIPTING = 16
_MOST_REMEMBERED = 512


def fused(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """For a pure function that reads no tensor's value, and calls `as_tensor` on what is plain."""
    return _wrapped(function, "fused")


def heavy(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """`fused` for an op on windows or channels: NumPy is so slow there that kernels pay early."""
    return _wrapped(function, "heavy")


def scripted(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """`fused` with no kernels of its own: for an op of one pass, whose gradient is a view."""
    return _wrapped(function, "scripted")


PLANNED_FROM = {"fused": large.FUSED, "heavy": large.HEAVY, "scripted": float("inf")}


def _wrapped(function: Callable[P, Tensor], kind: str) -> Callable[P, Tensor]:
    known: dict[object, Planned | Script | int | None] = {}  # or the calls so far, or never

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Tensor:
        arguments = (*args, *kwargs.values()) if kwargs else args
        limit = PLANNED_FROM[kind]
        if modes.trace is not None or modes.watchers:
            if type(modes.trace) is ScriptTrace and any(_size(x) >= limit for x in arguments):
                raise Untraceable("a part of it takes kernels")
            return isolated(function, args, kwargs)
        key: Any = [modes.recording, *kwargs]
        tensors, arrays, is_large = [], [], False
        for argument in arguments:
            if type(argument) in SIMPLE_SETTINGS:
                key += type(argument), argument
                continue
            if type(argument) is np.ndarray:
                argument = Plain(_kept(argument))
            data = getattr(argument, "_data", None)
            if type(data) is np.ndarray and isinstance(argument, TensorBase):
                key += data.shape, data.strides, data.dtype
                key.append(argument.is_plain or argument._tracked + 2)
                tensors.append(argument)
                arrays.append(data)
                is_large |= data.size >= limit
            elif setting := setting_key(argument):
                key.append(setting)
            else:
                return isolated(function, args, kwargs)
        if is_large and not kernels_allowed():
            return isolated(function, args, kwargs)
        key.append(is_large)

        way = known.get(key := tuple(key), 0)
        if type(way) is int:
            if len(known) >= _MOST_REMEMBERED:
                known.clear()
            if not is_large and way < CALLS_BEFORE_SCRIPTING:
                known[key] = way + 1
                return isolated(function, args, kwargs)
            given = _with_tensors(arguments, tensors)
            composite = Composite(function, tuple(kwargs), given)
            make = make_plans if is_large else make_script
            way = known[key] = make(composite, given) if kernels_allowed() else None
        if way is None:
            return isolated(function, args, kwargs)
        return way.run(tensors, arrays)  # type: ignore[union-attr]

    return wrapper


def _size(argument: object) -> int:
    return argument.size if isinstance(argument, TensorBase | np.ndarray) else 0


def _kept(array: Any) -> Any:
    """The array as a kernel can read it, and as a backward pass will still find it."""
    copy = modes.recording or array.size < large.LARGE or not array.flags.aligned
    return as_plain(array).astype(array.dtype.newbyteorder("="), copy=copy)


def _with_tensors(arguments: Sequence[Any], tensors: Sequence[TensorBase]) -> list[Any]:
    following = iter(tensors)
    return [next(following) if isinstance(x, TensorBase | np.ndarray) else x for x in arguments]


def from_result(
    name: str,
    forward: Callable[..., Tensor],
    backward: Callable[..., Tensor],
    x: Tensor,
    *settings: Any,
) -> Tensor:
    """`forward(x, *settings)`, with the gradient `backward(g, out, *settings)`."""

    def pull(record: Record, gradient: Tensor, wanted: Sequence[int]) -> list[Tensor]:
        return [backward(gradient, TensorBase.wrap(record.result, record), *settings)]

    result = attach(
        name, lambda x: forward(x, *settings), pull, [x], forward(x.detach(), *settings)
    )
    if isinstance(result._source, Record):
        result._source.operands = ()
    return result
