"""Operations that cut tensors apart, and put them or copies of their parts together."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise, product
from typing import TYPE_CHECKING, Any, Literal, Never

import numpy as np

from nnkit.core.composite import composite
from nnkit.core.conversion import snapshot
from nnkit.core.promotion import TensorLike, as_tensor, from_data, unify
from nnkit.core.views import along, assemble, basic_slice, reshape_unchecked
from nnkit.errors import ArgumentError, ShapeError, hints
from nnkit.graph.sizes import current, is_symbolic
from nnkit.ops.indexing import overlaid
from nnkit.ops.shapes import Ints, as_axes, as_ints, as_shape, broadcast_to, flatten

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor

PadMode = Literal["constant", "reflect", "replicate", "circular", "edge", "wrap"]


def concatenate(tensors: Iterable[TensorLike], axis: int = 0, **unknown: Never) -> Tensor:
    """Joins tensors along an axis that they already have."""
    if unknown:
        hints.refuse_keywords("concatenate", unknown)
    pieces = _unify_some(tensors)
    (axis,) = as_axes(axis, pieces[0].ndim)
    before, after = pieces[0].shape[:axis], pieces[0].shape[axis + 1 :]
    keys, end = [], 0
    for piece in pieces:
        shape = piece.shape
        if len(shape) <= axis or shape[:axis] != before or shape[axis + 1 :] != after:
            raise ShapeError(
                f"shapes {pieces[0].shape} and {shape} may differ only along axis {axis}"
            )
        keys.append(along(axis, slice(end, end := end + shape[axis])))
    return assemble((*before, end, *after), pieces, keys)


def stack(tensors: Iterable[TensorLike], axis: int = 0, **unknown: Never) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    if unknown:
        hints.refuse_keywords("stack", unknown)
    pieces = _unify_some(tensors)
    shape = pieces[0].shape
    (axis,) = as_axes(axis, len(shape) + 1)
    for piece in pieces:
        if piece.shape != shape:
            raise ShapeError(f"stack expects equal shapes, got {shape} and {piece.shape}")
    keys = [along(axis, position) for position in range(len(pieces))]
    return assemble((*shape[:axis], len(pieces), *shape[axis:]), pieces, keys)


def _unify_some(tensors: Iterable[TensorLike]) -> list[Tensor]:
    pieces = unify(*tensors)
    if not pieces:
        raise ArgumentError("expected at least one tensor to join, got none")
    return pieces


def split(
    x: TensorLike,
    ambiguous: object = None,
    /,
    *,
    size: Ints | None = None,
    sections: int | None = None,
    axis: int = 0,
    **unknown: Never,
) -> list[Tensor]:
    """Cuts into that many equal `sections`; or into parts of one `size`, or of each in a list."""
    if unknown:
        hints.refuse_keywords("split", unknown)
    if ambiguous is not None or (size is None) == (sections is None):
        raise ArgumentError(
            "split(x, 2) gives two parts in NumPy and parts of two in PyTorch; "
            "write either sections=2 or size=2"
        )
    x = as_tensor(x)
    (axis,) = as_axes(axis, x.ndim)
    length = x.shape[axis]
    if sections is not None:
        sizes = [length // max(sections, 1)] * sections
    elif isinstance(size, int | np.integer) and size > 0:
        sizes = [min(size, length - start) for start in range(0, max(length, 1), size)]
    else:
        sizes = list(as_shape(size))
    if not sizes or sum(sizes) != length:
        wanted = f"{sections} equal sections" if size is None else f"parts of size {size}"
        raise ShapeError(f"an axis of size {length} cannot be split into {wanted}")
    return [basic_slice(x, along(axis, slice(*span))) for span in pairwise([0, *accumulate(sizes)])]


def chunks(x: TensorLike, block_shape: Ints) -> list[Tensor]:
    """The whole blocks of that shape, in row-major order. What is left at the ends is dropped."""
    x, block = as_tensor(x), as_shape(block_shape)
    if len(block) != x.ndim or 0 in block:
        raise ShapeError(f"expected a size from 1 for each axis of {x.shape}, got {block}")
    cuts = [
        [slice(start, start + step) for start in range(0, length - step + 1, step)]
        for length, step in zip(x.shape, block, strict=True)
    ]
    return [basic_slice(x, (*key, ...)) for key in product(*cuts)]


def _rearranged(
    x: Tensor, runs: Sequence[Sequence[tuple[int, slice | None]]], fill: float
) -> Tensor:
    """For each axis, `runs` gives each stretch's length and where in `x` it comes from.

    None stands for `fill`, and a slice of one element is repeated.
    """
    ends = [[0, *accumulate(length for length, _ in axis)] for axis in runs]
    placed = [
        [
            (slice(*span), source)
            for span, (length, source) in zip(pairwise(at), axis, strict=True)
            if length
        ]
        for at, axis in zip(ends, runs, strict=True)
    ]
    shape = tuple(at[-1] for at in ends)
    pieces, keys = [], []
    for choice in product(*placed):
        sources = [source for _, source in choice]
        piece = (
            from_data(fill, x.dtype, x.device)
            if None in sources
            else basic_slice(x, (*sources, ...))
        )
        sizes = tuple([target.stop - target.start for target, _ in choice])
        pieces.append(piece if piece.shape == sizes else broadcast_to(piece, sizes))
        keys.append((*[target for target, _ in choice], ...))
    return (
        assemble(shape, pieces, keys)
        if pieces
        else reshape_unchecked(basic_slice(flatten(x), (slice(0), ...)), shape)
    )


@composite
def pad(x: TensorLike, pad_width: Any, mode: PadMode = "constant", value: float = 0) -> Tensor:
    """Extends each axis by `(before, after)`; one pair, or one number, serves for all axes.

    `"reflect"` mirrors without repeating the edge, `"replicate"` (or `"edge"`) repeats it, and
    `"circular"` (or `"wrap"`) continues from the other end.
    """
    x = as_tensor(x)
    try:
        given = pad_width.tolist() if hasattr(pad_width, "tolist") else pad_width
        is_nested = isinstance(given, Sequence) and any(isinstance(n, Iterable) for n in given)
        widths = [
            _stretched(pair, 2) for pair in _stretched(given if is_nested else [given], x.ndim)
        ]
    except ValueError:
        raise ShapeError(
            f"expected (before, after) for each of {x.ndim} axes, got {pad_width}"
        ) from None
    pairs, runs = [*map(as_shape, widths)], []
    if mode == "constant" and any(is_symbolic(current(n)) for pair in pairs for n in pair):
        # A margin that may or may not be empty would need a guard, so it lies on a background.
        inside = [slice(pair[0], pair[0] + n) for n, pair in zip(x.shape, pairs, strict=True)]
        shape = tuple(n + sum(pair) for n, pair in zip(x.shape, pairs, strict=True))
        return overlaid(broadcast_to(from_data(value, x.dtype, x.device), shape), (*inside, ...), x)
    for length, (before, after) in zip(x.shape, pairs, strict=True):
        ends = _margins(mode, length, before, after) if before or after else (None, None)
        runs.append([(before, ends[0]), (length, slice(None)), (after, ends[1])])
    return _rearranged(x, runs, value)


def _stretched(widths: Any, count: int) -> list[Any]:
    """Broadcasts one level of nesting. An array of them would fix symbolic sizes."""
    items = list(widths) if isinstance(widths, Iterable) else [widths]
    if len(items) not in (1, count):
        raise ValueError
    return items * (count // len(items))


def _margins(mode: str, length: int, before: int, after: int) -> tuple[slice | None, slice | None]:
    if mode == "constant":
        return None, None
    if mode in ("replicate", "edge"):
        most, margins = before + after if length else 0, (slice(1), slice(-1, None))
    elif mode in ("circular", "wrap"):
        most, margins = length, (slice(length - before, None), slice(after))
    elif mode == "reflect":
        most, margins = length - 1, (slice(before, 0, -1), slice(-2, -2 - after, -1))
    else:
        raise ArgumentError(
            f"expected constant, reflect, replicate or circular padding, got {mode!r}"
        )
    if max(before, after) > most:
        raise ShapeError(f"{mode} padding of an axis of size {length} adds at most {max(most, 0)}")
    return margins


@composite
def roll(x: TensorLike, shift: Ints, axis: Ints | None = None) -> Tensor:
    """Moves elements forward, and those that fall off to the front. With no axis, as if flat."""
    x = as_tensor(x)
    if axis is None:
        return reshape_unchecked(roll(flatten(x), shift, 0), x.shape)
    axes, shifts = as_axes(axis, x.ndim), as_ints(shift)
    if len(shifts) not in (1, len(axes)):
        raise ShapeError(f"expected a shift for each of the axes {axis}, got {shift}")
    amounts = dict(zip(axes, shifts * len(axes), strict=False))
    runs = []
    for position, length in enumerate(x.shape):
        moved = amounts.get(position, 0)
        moved = (
            moved
            if 0 <= moved <= length
            else moved + length
            if -length <= moved < 0
            else moved % max(length, 1)
        )
        runs.append([(moved, slice(length - moved, None)), (length - moved, slice(length - moved))])
    return _rearranged(x, runs, 0) if x.size else snapshot(x)
