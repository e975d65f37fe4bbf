"""Looks up rows of a table, one by one or pooled in bags."""

import math
from typing import Any, Literal, TypeAlias, get_args

from nnkit.autograd.sparse import SparseBatch
from nnkit.autograd.tensor import Tensor
from nnkit.autograd.variable import Variable
from nnkit.core.composite import composite
from nnkit.core.conversion import cast, widen
from nnkit.core.dispatch import check, custom_vjp
from nnkit.core.modes import modes
from nnkit.core.promotion import TensorLike, as_floating, as_tensor
from nnkit.core.storage import Quantized
from nnkit.core.tape import TapeNode
from nnkit.core.views import reshape_unchecked
from nnkit.errors import ArgumentError, ShapeError
from nnkit.functional.arguments import require_choice
from nnkit.graph.dtypes import INT64, DType, is_half
from nnkit.ops.bounds import checked_indices
from nnkit.ops.creation import arange, zeros
from nnkit.ops.gathering import add_rows, put_rows, take_rows
from nnkit.ops.logic import isnan, where
from nnkit.ops.quantization import dequantize_to, parts_of
from nnkit.ops.row_sparse import RowSparseGradient
from nnkit.ops.segments import counts_of, maxima

BagMode: TypeAlias = Literal["sum", "mean", "max"]
BAG_MODES = get_args(BagMode)


def embedding(
    input: TensorLike,
    weight: TensorLike,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` `(rows, width)` at the integers `input`: `(*input.shape, width)`.

    The row at `padding_idx` gets no gradient. Rows that are read are first scaled down to
    `max_norm`, for good if `weight` is a field. With `sparse`, the gradient is kept as the rows
    that were read. Raises `OutOfRangeError` for an index that is negative or too large.
    """
    weight = _as_table(weight)
    indices, (height, width) = as_tensor(input, like=weight), weight.shape
    padding = padding_row(padding_idx, height)
    if max_norm is not None and indices.size:
        weight = _renormed(weight, _as_indices(indices, weight).flatten(), max_norm, norm_type)
    if not (modes.grad_enabled and weight.requires_grad):
        return _picked(weight, indices)
    indices = indices.detach()

    def vjp(node: TapeNode, gradient: Tensor, wanted: object) -> list[Any]:
        flat = reshape_unchecked(cast(indices, INT64), (indices.size,))
        values = reshape_unchecked(gradient, (flat.size, width))
        if scale_grad_by_freq:
            values = values / counts_of(flat, height)[flat]
        rows = RowSparseGradient(flat, values, height)
        rows = rows if padding is None else rows.without(padding)
        return [rows if sparse else rows.dense()]

    result = custom_vjp(
        "embedding", _picked, vjp, [weight, indices], _picked(weight.detach(), indices)
    )
    if isinstance(
        result._source, TapeNode
    ):  # a table that is held would be copied by the next step
        result._source.operands, result._source.result = (), None
    return result


def embedding_bag(
    input: TensorLike,
    weight: TensorLike,
    offsets: TensorLike | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: BagMode = "mean",
    sparse: bool = False,
    per_sample_weights: TensorLike | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The sum, mean or maximum of each bag of rows, of shape `(bags, width)`.

    `input` has a bag in each row, or is a vector in which bags start at `offsets`. With
    `include_last_offset`, the last of those ends the last bag. Entries equal to `padding_idx` are
    left out, and an empty bag gives zeros. `per_sample_weights` multiply the terms of a sum.
    The other arguments are those of `embedding`.
    """
    require_choice("mode", mode, BAG_MODES)
    weight = _as_table(weight)
    indices = _as_indices(input, weight)
    if indices.ndim != (2 if offsets is None else 1):
        raise ShapeError(
            "expected a matrix with a bag in each row, or a vector with offsets; "
            f"got shape {indices.shape} and {'no ' if offsets is None else ''}offsets"
        )
    padding = padding_row(padding_idx, weight.shape[0])
    is_plain_sum = mode != "max" and offsets is None and per_sample_weights is None
    is_only_read = max_norm is None and not (modes.grad_enabled and weight.requires_grad)
    if is_plain_sum and is_only_read and not (is_half(weight.dtype) or weight.scheme):
        return _summed(weight, indices, padding, mode)
    rows = embedding(indices, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
    if per_sample_weights is not None:
        factors = as_tensor(per_sample_weights, like=weight)
        if mode != "sum":
            raise ArgumentError(f'per_sample_weights need mode="sum", got {mode!r}')
        if factors.shape != indices.shape:
            raise ShapeError(
                f"expected per_sample_weights of shape {indices.shape}, got {factors.shape}"
            )
        rows = widen(rows) * factors[..., None]
    present = indices != (-1 if padding is None else padding)
    if offsets is None:
        return cast(_pooled_evenly(rows, present, mode), weight.dtype)
    starts = _as_offsets(offsets, indices)
    pooled = _pooled_from(starts, rows, present, mode)
    return cast(pooled[:-1] if include_last_offset else pooled, weight.dtype)


def padding_row(padding_idx: int | None, height: int) -> int | None:
    """`padding_idx` counted from the start."""
    if padding_idx is not None and padding_idx not in range(-height, height):
        raise ArgumentError(f"expected padding_idx to be one of {height} rows, got {padding_idx!r}")
    return None if padding_idx is None else int(padding_idx) % height


def _as_table(weight: TensorLike) -> Tensor:
    table = as_floating(weight)
    if table.ndim != 2:
        raise ShapeError(f"expected a weight (rows, width) after the indices, got {table.shape}")
    return table


def _as_indices(given: TensorLike, table: Tensor) -> Tensor:
    indices = as_tensor(given, like=table)
    indices = indices if indices.size else cast(indices, INT64)  # as `[]` is
    return checked_indices(indices, table.shape[0], "the embedding table", lowest=0)


def _as_offsets(given: TensorLike, indices: Tensor) -> Tensor:
    offsets = as_tensor(given, like=indices)
    if offsets.ndim != 1 or not offsets.size:
        raise ShapeError(f"expected a vector of offsets that starts with 0, got {offsets.shape}")
    offsets = checked_indices(offsets, indices.size + 1, "the offsets", lowest=0)
    check(
        (offsets[0] == 0) & (offsets[1:] >= offsets[:-1]).all(),
        lambda found: ArgumentError(f"expected offsets that rise from 0, got {found}"),
        offsets,
    )
    return offsets


@composite
def _picked(table: Tensor, indices: Tensor) -> Tensor:
    if type(data := table._data) is Quantized:
        width, group = data.shape[1], data.scheme.group
        return _picked_quantized(*parts_of(table), indices, data.dtype, width, group)
    rows = take_rows(table[None], _as_indices(indices, table).flatten())
    return rows.reshape(*indices.shape, table.shape[1])


@composite
def _picked_quantized(
    integers: Tensor, scales: Tensor, indices: Tensor, dtype: DType, width: int, group: int | None
) -> Tensor:
    flat = _as_indices(indices, scales).flatten()
    integers, scales = (take_rows(part[None], flat)[0] for part in (integers, scales))
    return dequantize_to(dtype, integers, scales, width, group).reshape(*indices.shape, width)


def _renormed(table: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    """The gradient passes as if the table had held the shortened rows all along."""
    if not max_norm >= 0:
        raise ArgumentError(f"expected max_norm to be 0 or more, got {max_norm!r}")
    rows = widen(_picked(table.detach(), indices))
    norms = rows.norm(norm_type, 1, keepdims=True)
    rows = cast(where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows), table.dtype)
    shortened = put_rows(table.detach(), indices, rows[None])
    if isinstance(table, Variable):
        table.assign(shortened)
        return table
    return custom_vjp("max_norm", None, lambda _, gradient, __: [gradient], [table], shortened)


@composite
def _summed(table: Tensor, indices: Tensor, padding: int | None, mode: BagMode) -> Tensor:
    """Without a gradient to keep as rows, they are added as they are read."""
    features = indices if padding is None else where(indices == padding, -1, indices)
    total = SparseBatch(features, table.shape[0]) @ table
    return total / (features >= 0).sum(1, keepdims=True).clip(1) if mode == "mean" else total


@composite
def _pooled_evenly(rows: Tensor, present: Tensor, mode: BagMode) -> Tensor:
    present = present[..., None]
    counts = present.sum(1)
    if mode == "max" and rows.size:
        first = where(present, rows, -math.inf).argmax(1, keepdims=True)
        return where(counts > 0, rows.take_along_axis(first, 1)[:, 0], 0)
    total = where(present, widen(rows), 0).sum(1)
    return total / counts.clip(1) if mode == "mean" else total


@composite
def _pooled_from(starts: Tensor, rows: Tensor, present: Tensor, mode: BagMode) -> Tensor:
    if not rows.size:
        return zeros((starts.shape[0], rows.shape[1]), rows.dtype, rows.device) + rows.sum()
    bags, present = counts_of(starts, rows.shape[0] + 1)[:-1, 0].cumsum(0) - 1, present[:, None]
    counts = add_rows(cast(present, INT64)[None], bags, starts.shape[0])[0]
    if mode == "max":
        values = where(present, rows.detach(), -math.inf)
        best = take_rows(maxima(values, bags, starts.shape[0])[None], bags)[0]
        # The first of a tie takes the whole gradient.
        places, wins = arange(rows.shape[0], device=rows.device), (values == best) | isnan(values)
        earliness = where(wins & present, -places[:, None], 1 - rows.shape[0])
        first = -maxima(earliness, bags, starts.shape[0])
        return where(counts > 0, rows.take_along_axis(first, 0), 0)
    total = add_rows(where(present, rows, 0)[None], bags, starts.shape[0])[0]
    return total / counts.clip(1) if mode == "mean" else total
