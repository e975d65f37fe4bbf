"""Ops with a gradient of the user's own, and a way to check one."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import wraps
from typing import Any

import numpy as np

from nnkit.autograd.backward import jacobian
from nnkit.autograd.tensor import Tensor
from nnkit.core.backpropagation import history
from nnkit.core.conversion import snapshot
from nnkit.core.dispatch import custom_vjp
from nnkit.core.modes import modes, set_grad_enabled
from nnkit.core.promotion import TensorLike, as_tensor, is_tensor
from nnkit.core.tape import TapeNode, source_of
from nnkit.errors import ArgumentError, GradientError, ShapeError
from nnkit.graph.primitives import broadcast_shapes
from nnkit.ops.creation import tensor, zeros_like


def custom_op(
    forward: Callable[..., TensorLike], backward: Callable[..., Any]
) -> Callable[..., Tensor]:
    """An op that computes `forward(*inputs)` and differentiates by `backward(g, out, *inputs)`.

    Inputs are tensors; keyword settings are passed on to both. `backward` returns a gradient for
    each input, as a tuple if there are several, with None for none. Written in tensor ops, the two
    compile, run on any device, and differentiate to any order. They may call NumPy through
    `callback`.
    """
    name = getattr(forward, "__name__", "custom_op")

    @wraps(forward)
    def op(*inputs: TensorLike, **settings: Any) -> Tensor:
        like = next((x for x in inputs if is_tensor(x)), None)
        tensors = [as_tensor(x, like) for x in inputs]

        settings = {key: _as_it_is_now(value) for key, value in settings.items()}
        result = as_tensor(forward(*(x.detach() for x in tensors), **settings), like)
        if result.requires_grad and modes.grad_enabled:
            raise GradientError(
                f"{name} uses a tensor that requires a gradient and would get none; "
                "pass it as a positional input"
            )

        def vjp(node: TapeNode, gradient: Tensor, positions: Sequence[int]) -> list[Tensor]:
            operands, since = node.all_operands(), TapeNode().time
            cotangents = backward(gradient, Tensor.wrap(node.result, node), *operands, **settings)
            cotangents = cotangents if isinstance(cotangents, tuple) else (cotangents,)
            if len(cotangents) != len(operands):
                raise GradientError(
                    f"expected a tuple of {len(operands)} gradients for {name}, "
                    f"got {len(cotangents)}"
                )
            checked = [_checked(cotangents[n], operands[n], name) for n in positions]
            return [_unless_cut(x, gradient, since, name) for x in checked]

        return custom_vjp(name, None, vjp, tensors, result)

    return op


def _as_it_is_now(setting: Any) -> Any:
    """The backward pass must see what the forward pass saw."""
    if is_tensor(setting):
        return snapshot(setting)
    return deepcopy(setting) if isinstance(setting, np.ndarray | list | dict) else setting


def _checked(cotangent: TensorLike | None, operand: Tensor, name: str) -> Tensor:
    gradient = zeros_like(operand) if cotangent is None else snapshot(as_tensor(cotangent, operand))
    if broadcast_shapes(gradient.shape, operand.shape) != gradient.shape:
        raise ShapeError(
            f"expected a gradient of shape {operand.shape} for {name}, got {gradient.shape}"
        )
    return gradient


def _unless_cut(cotangent: Tensor, upstream: Tensor, since: int, name: str) -> Tensor:
    """One that was made from the values of `upstream` would have a derivative of zero."""
    if not (modes.grad_enabled and upstream._tracked) or modes.trace is not None:
        return cotangent
    if any(x is source_of(upstream) for x in history(cotangent, since)[1]) or not cotangent.any():
        return cotangent
    obstacle = (
        f"the backward function of {name} takes its gradient off the tape, as g.numpy() does, so "
        "it cannot be differentiated; apply tensor ops to g"
    )
    return Tensor.wrap(cotangent._data, TapeNode(obstacle=obstacle))


def gradcheck(
    function: Callable[..., Tensor],
    *inputs: TensorLike,
    step: float = 1e-6,
    rtol: float = 1e-5,
    atol: float = 1e-7,
) -> bool:
    """Compares the gradients of `function(*inputs)` with central differences, in float64.

    Returns True, or raises `GradientError` at the first element that differs. Every floating
    input is checked, an element at a time, so keep them small.
    """
    values = [tensor(x) for x in inputs]
    checked = [n for n, x in enumerate(values) if x.is_floating]
    if not checked:
        raise ArgumentError("gradcheck expects at least one floating input")
    for n in checked:
        values[n] = tensor(inputs[n], "float64", requires_grad=True)
    with set_grad_enabled(True):
        result = function(*values)
        if not is_tensor(result) or result.dtype != np.float64:
            raise GradientError(f"gradcheck needs one float64 tensor as the result, got {result!r}")
        jacobians = jacobian(result, [values[n] for n in checked])
        for n, computed in zip(checked, jacobians, strict=True):
            ours = computed.numpy()
            expected = _differences(function, values, n, step, ours.shape)
            wrong = np.argwhere(~np.isclose(ours, expected, rtol, atol))
            if len(wrong):
                at = tuple(wrong[0].tolist())
                raise GradientError(
                    f"the derivative of result{list(at[: result.ndim])} by element "
                    f"{list(at[result.ndim :])} of input {n} is {ours[at]}, but finite "
                    f"differences give {expected[at]}"
                )
    return True


def _differences(
    function: Callable[..., Tensor],
    values: Sequence[Tensor],
    which: int,
    step: float,
    shape: tuple[int, ...],
) -> Any:
    slopes, x = np.zeros(shape), values[which]
    for position in np.ndindex(x.shape):
        for nudge in (step, -step):
            moved = x.numpy()
            moved[position] += nudge
            nudged = tensor(moved, device=x.device, requires_grad=True)
            result = function(*values[:which], nudged, *values[which + 1 :])
            slopes[(..., *position)] += result.numpy() / (2 * nudge)
    return slopes
