"""Reverse-mode differentiation. Rules are tensor ops, so it nests and it traces."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, overload

from nnkit.autograd.base import Source, TensorBase
from nnkit.autograd.gradients import Gradients
from nnkit.autograd.modes import recording
from nnkit.autograd.operands import cast
from nnkit.autograd.ops.creation import ones_like, zeros_like
from nnkit.autograd.ops.shapes import reshape_to
from nnkit.autograd.records import Record, source_of
from nnkit.errors import GradientError
from nnkit.graph.primitives import Shape

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor


def backward(loss: Tensor, into: Gradients | None = None, retain_graph: bool = False) -> Gradients:
    """The gradients of a one-element tensor, for each tensor it was made from that requires one.

    With `into`, they are added to that store, which is returned. The graph is freed on the way
    unless `retain_graph` is set.
    """
    _require_scalar(loss)
    if not loss.requires_grad:
        raise GradientError(
            "this tensor depends on nothing that requires a gradient: it was computed under "
            "nn.no_grad(), or from frozen or detached tensors only"
        )
    records, leaves = _history(loss)
    with recording(False):
        found = _propagate(loss, records, {id(leaf) for leaf in leaves}, retain_graph)
        gradients = Gradients((leaf, found[id(leaf)]) for leaf in leaves)
        if into is None:
            return gradients
        into.update(into + gradients)
    return into


@overload
def grad(y: Tensor, wrt: Tensor, create_graph: bool = ..., retain_graph: bool = ...) -> Tensor: ...
@overload
def grad(
    y: Tensor, wrt: Sequence[Tensor], create_graph: bool = ..., retain_graph: bool = ...
) -> list[Tensor]: ...
def grad(
    y: Tensor,
    wrt: Tensor | Sequence[Tensor],
    create_graph: bool = False,
    retain_graph: bool = False,
) -> Tensor | list[Tensor]:
    """The gradient of the one-element `y` for one tensor, or a list of them for a list.

    No other gradient is computed. It is zero where `y` does not depend on the tensor. With
    `create_graph` the result can be differentiated again.
    """
    if isinstance(wrt, TensorBase):
        return grad(y, [wrt], create_graph, retain_graph)[0]
    _require_scalar(y)
    if not all(tensor.requires_grad for tensor in wrt):
        raise GradientError("nn.grad needs tensors that were made with requires_grad=True")
    if not y.requires_grad:
        raise GradientError(
            "this tensor depends on nothing that requires a gradient; if it is itself a "
            "gradient, compute it with create_graph=True"
        )
    wanted = [id(source_of(tensor)) for tensor in wrt]
    with recording(create_graph):
        found = _propagate(y, _history(y)[0], set(wanted), retain_graph or create_graph)
        results = [
            found[key] if key in found else zeros_like(tensor)
            for key, tensor in zip(wanted, wrt, strict=True)
        ]
    if create_graph:  # a constant gradient can still be differentiated: to zero
        return [x if x.requires_grad else TensorBase.wrap(x._data, Record()) for x in results]
    return results


def _require_scalar(y: Tensor) -> None:
    if y.size != 1:
        raise GradientError(
            f"expected a loss of one element, got shape {y.shape}; reduce it with .mean() or .sum()"
        )


def _history(y: Tensor) -> tuple[list[Record], list[Any]]:
    """The records that led to `y`, oldest first, and the tensors that they start from."""
    reached: dict[int, Source] = {}
    pending = [source_of(y)]
    while pending:
        source = pending.pop()
        if id(source) not in reached:
            reached[id(source)] = source
            if isinstance(source, Record):
                pending += [edge[1] for edge in reversed(source.edges)]
    records = [source for source in reached.values() if isinstance(source, Record)]
    records.sort(key=attrgetter("time"))
    return records, [source for source in reached.values() if not isinstance(source, Record)]


def _propagate(
    y: Tensor, records: list[Record], wanted: Collection[int], retain: bool
) -> dict[int, Tensor]:
    """The gradients of the sources whose ids are `wanted`, by id."""
    useful = set(wanted)
    for record in records:
        if record.obstacle is not None and id(record) not in wanted:
            raise GradientError(record.obstacle)
        for edge in record.edges:
            if id(edge[1]) in useful:
                useful.add(id(record))

    gradients = {id(source_of(y)): ones_like(y)}
    for record in reversed(records):
        edges = [edge for edge in record.edges if id(edge[1]) in useful]
        if not edges:
            continue
        upstream = gradients[id(record)] if id(record) in wanted else gradients.pop(id(record))
        for edge in edges:
            _, source, shape, dtype = edge
            share = cast(_unbroadcast(record.pull(upstream, edge), shape), dtype)
            earlier = gradients.get(id(source))
            gradients[id(source)] = share if earlier is None else earlier + share
        if not retain:
            record.release()
    return gradients


def _unbroadcast(gradient: Tensor, shape: Shape) -> Tensor:
    if gradient.shape == shape:
        return gradient
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = [axis for axis, size in enumerate(padded) if size != gradient.shape[axis]]
    summed = gradient.sum(axes, keepdims=True)
    return summed if summed.shape == shape else reshape_to(summed, shape)
