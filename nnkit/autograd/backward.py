"""The ways to ask for gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Never, overload

from nnkit.autograd.gradients import Gradients
from nnkit.core.backpropagation import history, propagate
from nnkit.core.conversion import cast, snapshot
from nnkit.core.modes import no_grad
from nnkit.core.promotion import TensorLike, as_tensor, from_data
from nnkit.core.storage import TensorBase
from nnkit.core.tape import TapeNode, source_of
from nnkit.core.views import reshape_unchecked
from nnkit.errors import GradientError, ShapeError, hints
from nnkit.ops.creation import positions_in, zeros, zeros_like
from nnkit.ops.joining import stack
from nnkit.ops.row_sparse import RowSparseGradient

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor


def backward(
    loss: Tensor, into: Gradients | None = None, retain_graph: bool = False, **unknown: Never
) -> Gradients:
    """The gradients of a one-element tensor, for each tensor it was made from that requires one.

    With `into`, they are added to that store, which is returned. The graph is freed on the way
    unless `retain_graph` is set.
    """
    if unknown:
        hints.refuse_keywords("backward", unknown)
    upstream = _upstream_of(loss, None)
    nodes, leaves = history(loss)
    rows: dict[int, list[RowSparseGradient]] = {}
    found = propagate(loss, upstream, nodes, set(map(id, leaves)), False, retain_graph, rows)
    gradients = Gradients.of_checked(
        [
            (x, RowSparseGradient.joined(rows[id(x)]) if id(x) in rows else found[id(x)])
            for x in leaves
        ]
    )
    if into is None:
        return gradients
    with no_grad():
        into.update(into + gradients)
    return into


@overload
def grad(
    y: Tensor,
    wrt: Tensor,
    create_graph: bool = ...,
    retain_graph: bool = ...,
    upstream: TensorLike | None = ...,
) -> Tensor: ...
@overload
def grad(
    y: Tensor,
    wrt: Sequence[Tensor],
    create_graph: bool = ...,
    retain_graph: bool = ...,
    upstream: TensorLike | None = ...,
) -> list[Tensor]: ...
def grad(
    y: Tensor,
    wrt: Tensor | Sequence[Tensor],
    create_graph: bool = False,
    retain_graph: bool = False,
    upstream: TensorLike | None = None,
    **unknown: Never,
) -> Tensor | list[Tensor]:
    """The gradient of `y` for one tensor, or a list of them for a list. No others are computed.

    `y` has one element, unless `upstream` gives a gradient for each of its own. The result is zero
    where `y` does not depend on the tensor. With `create_graph` it can be differentiated again.
    """
    if unknown:
        hints.refuse_keywords("grad", unknown)
    tensors = [wrt] if isinstance(wrt, TensorBase) else list(wrt)
    wanted = []
    for tensor in tensors:
        if not getattr(tensor, "_tracked", False):
            raise GradientError(
                "nn.grad needs tensors that were made with requires_grad=True, before y was "
                "computed from them"
            )
        wanted.append(id(source_of(tensor)))
    start = _upstream_of(y, upstream)
    found = propagate(y, start, history(y)[0], wanted, create_graph, retain_graph or create_graph)
    results = []
    for key, tensor in zip(wanted, tensors):  # noqa: B905 (one each, and `strict` is slow)
        result = found[key] if key in found else zeros_like(tensor)
        if result._tracked != create_graph:  # a constant gradient can be differentiated: to zero
            result = TensorBase.wrap(result._data, TapeNode() if create_graph else None)
        results.append(result)
    return results[0] if isinstance(wrt, TensorBase) else results


def _upstream_of(y: Tensor, given: TensorLike | None) -> Tensor:
    if not getattr(y, "_tracked", False):
        raise GradientError(
            "this tensor depends on nothing that requires a gradient: it was computed under "
            "nn.no_grad(), from frozen or detached tensors only, or as a gradient without "
            "create_graph=True"
        )
    if given is None:
        if y.size != 1:
            raise GradientError(
                f"expected a loss of one element, got shape {y.shape}; reduce it with .mean(), or "
                "write (y * g).sum() to give each element the upstream gradient g"
            )
        one = from_data(1, y.dtype, y.device)
        return reshape_unchecked(one, y.shape) if y.shape else one
    upstream = cast(snapshot(as_tensor(given, y)), y._data.dtype)
    if upstream._data.shape != y._data.shape:
        raise ShapeError(f"expected an upstream gradient of shape {y.shape}, got {upstream.shape}")
    return upstream


@overload
def jacobian(y: Tensor, wrt: Tensor, create_graph: bool = ...) -> Tensor: ...
@overload
def jacobian(y: Tensor, wrt: Sequence[Tensor], create_graph: bool = ...) -> list[Tensor]: ...
def jacobian(y: Tensor, wrt: Any, create_graph: bool = False) -> Tensor | list[Tensor]:
    """The derivative of each element of `y` by each element of a tensor, or of each in a list.

    Its shape is `y.shape + wrt.shape`. It takes a backward pass per element, and keeps the graph.
    """
    if isinstance(wrt, TensorBase):
        return jacobian(y, [wrt], create_graph)[0]  # type: ignore[list-item]
    if not isinstance(y, TensorBase):
        raise GradientError(f"write jacobian(f(x), x); got a {type(y).__name__} in place of f(x)")
    if y.size == 0:
        return [zeros(y.shape + x.shape, x.dtype, x.device) for x in wrt]
    positions = positions_in(y)
    rows = [grad(y, wrt, create_graph, True, positions == n) for n in range(y.size)]
    columns = zip(wrt, zip(*rows, strict=True), strict=True)
    return [reshape_unchecked(stack(column), y.shape + x.shape) for x, column in columns]
