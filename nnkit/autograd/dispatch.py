"""The one point that every operation passes: it runs or is traced, and is recorded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nnkit.autograd.base import Storage, TensorBase
from nnkit.autograd.modes import modes
from nnkit.autograd.records import Op, OpRecord, source_of
from nnkit.backends.cpu.arrays import CPU
from nnkit.backends.devices import Device, device_named
from nnkit.errors import DeviceError, Error
from nnkit.graph.dtypes import FLOAT64, is_floating
from nnkit.graph.primitives import Primitive

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor


def apply(op: Op, *operands: TensorBase, **params: Any) -> Tensor:
    trace = modes.trace
    if trace is None:
        device: Device = CPU
        values = []
        for operand in operands:
            values.append(operand._data)
            if type(operand._data) is not np.ndarray:
                device = _common_device(operands)
        try:
            result = device.run(op.primitive, values, params)
        except ValueError:
            op.primitive.infer(*values, **params)  # raises the clearer error, if there is one
            raise
    else:
        values = [trace.read(operand) for operand in operands]
        result = trace.add(op.primitive, *values, **params)

    if op.rules and modes.recording:
        edges = [
            (position, source_of(operand), operand._data.shape, operand._data.dtype)
            for position, operand in enumerate(operands)
            if operand._tracked
        ]
        if edges and is_floating(result.dtype):
            return TensorBase.wrap(result, OpRecord(op, edges, values, result, params))
    return TensorBase.wrap(result)


def create(primitive: Primitive, device: str, **params: Any) -> Tensor:
    """Runs a primitive that has no operand to say where."""
    if modes.trace is not None and device == "cpu":
        return TensorBase.wrap(modes.trace.add(primitive, **params))
    return TensorBase.wrap(device_named(device).run(primitive, (), params))


def read(tensor: TensorBase) -> Storage:
    """The storage that an operation would see now."""
    return tensor._array() if modes.trace is None else modes.trace.read(tensor)


def check(condition: Tensor, failure: Callable[..., Error], *evidence: Tensor) -> None:
    """Raises `failure(*arrays of the evidence)` unless the one-element `condition` holds.

    A compiled function makes the check on every call, and no write that follows a failure happens.
    """
    if modes.trace is not None:
        modes.trace.check(condition, failure, evidence)
    elif not condition:
        raise failure(*(tensor._host() for tensor in evidence))


def from_host(compute: Callable[[Any], float], argument: Tensor) -> Tensor:
    """`compute(argument.item())` as a float64 tensor. A compiled function asks on each call."""
    if modes.trace is not None:
        return TensorBase.wrap(modes.trace.from_host(compute, argument))
    return TensorBase.wrap(np.array(compute(argument.item()), FLOAT64))


def after_call(action: Callable[[], object]) -> None:
    """Runs `action` now or, in a compiled function, after each call that succeeds."""
    if modes.trace is not None:
        modes.trace.afterwards.append(action)
    else:
        action()


def _common_device(operands: Sequence[TensorBase]) -> Device:
    for operand in operands:
        operand._array()
    first, *others = dict.fromkeys(operand.device for operand in operands)
    if others:
        raise DeviceError(
            f"expected tensors on one device, got {first} and {others[0]}; "
            f'move one with .to("{first}")'
        )
    return device_named(first)
