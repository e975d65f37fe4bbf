"""`@fused`: a composite op runs as one step, forward and backward, instead of op by op.

On large tensors that step is generated kernels. On small ones it is a script of NumPy calls, once
the same call has come often enough to pay for tracing it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, ParamSpec

import numpy as np

from nnkit.autograd.base import TensorBase
from nnkit.autograd.composite import Composite, isolated
from nnkit.autograd.dispatch import attach
from nnkit.autograd.modes import modes
from nnkit.autograd.native import SIMPLE_SETTINGS, Plain, run_natively, setting_key
from nnkit.autograd.operands import as_plain
from nnkit.autograd.records import FunctionRecord, Record, edges_of
from nnkit.autograd.scripting import Script, make_script
from nnkit.backends.cpu.arrays import quiet
from nnkit.backends.cpu.large import LARGE

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor

P = ParamSpec("P")

CALLS_BEFORE_SCRIPTING = 16
_MOST_REMEMBERED = 1024


def fused(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """For a pure function that reads no tensor's value, and calls `as_tensor` on what is plain."""
    return _wrapped(function, _run_large)


def scripted(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """`fused` on small tensors only: for an op of one pass, whose gradient is a view."""
    return _wrapped(function, isolated)


def _wrapped(
    function: Callable[P, Tensor], run_large: Callable[..., Tensor]
) -> Callable[P, Tensor]:
    known: dict[object, Script | int | None] = {}  # a script, the calls so far, or None for never

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Tensor:
        arguments = (*args, *kwargs.values()) if kwargs else args
        key: Any = [modes.recording, *kwargs]
        tensors, arrays = [], []
        for argument in arguments:
            kind = type(argument)
            if kind in SIMPLE_SETTINGS:
                key += kind, argument
                continue
            if kind is np.ndarray and argument.dtype.isnative:
                argument = Plain(argument)
            data = getattr(argument, "_data", None)
            if type(data) is not np.ndarray or not isinstance(argument, TensorBase):
                setting = setting_key(argument)
                if setting is None:
                    break
                key.append(setting)
            elif data.size >= LARGE:
                return run_large(function, args, kwargs)
            else:
                key += data.shape, data.dtype, argument.is_plain or argument._tracked + 2
                tensors.append(argument)
                arrays.append(data.copy() if argument.is_plain else data)
        else:
            if modes.trace is None and not modes.watchers:
                script = known.get(key := tuple(key), 0)
                if type(script) is Script:
                    return _run_script(script, tensors, arrays)
                if script == CALLS_BEFORE_SCRIPTING:
                    known[key] = None  # unless it can be made
                    known[key] = make_script(function, args, kwargs)
                elif type(script) is int:
                    if len(known) >= _MOST_REMEMBERED:
                        known.clear()
                    known[key] = script + 1
        return isolated(function, args, kwargs)

    return wrapper


def _run_script(script: Script, tensors: Sequence[TensorBase], arrays: list[Any]) -> Tensor:
    results = quiet.run(script.run, *arrays)
    data = np.asarray(results[0])
    if len(results) == 1:
        return TensorBase.wrap(data)
    pull = partial(script.pull, results[1])
    composite = script.composite
    record = FunctionRecord(composite.name, composite.redo, pull, edges_of(tensors), arrays, None)
    return TensorBase.wrap(data, record)


def _run_large(
    function: Callable[..., Tensor], args: Sequence[Any], kwargs: dict[str, Any]
) -> Tensor:
    """The backward pass keeps only the arguments, and computes what it needs from them again."""
    given = [*args, *kwargs.values()]
    tracked = modes.recording and any(getattr(x, "_tracked", False) for x in given)
    arguments = [
        Plain(as_plain(x).astype(x.dtype.newbyteorder("="), copy=tracked or not x.flags.aligned))
        if type(x) is np.ndarray
        else x
        for x in given
    ]
    composite = Composite(function, tuple(kwargs), arguments)
    results = run_natively(composite.forward, (function, composite.names), arguments)
    if results is None:
        return isolated(function, args, kwargs)
    tensors = [x for x in arguments if isinstance(x, TensorBase)]
    return attach(composite.name, composite.redo, composite.pull_natively, tensors, results[0])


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
