"""Shares a matrix product out among threads."""

from math import prod
from typing import NamedTuple

import numpy as np

from nnkit.backends.cpu.target import LANES, PANEL_DEPTH, PANEL_ROWS, tile_shape
from nnkit.backends.cpu.tasks import Arguments, Scratch, Task, calling, spans
from nnkit.graph import primitives
from nnkit.graph.ir import Node
from nnkit.graph.layouts import Layout, layout_of
from nnkit.graph.passes.products import MOST_FOLDED_AXES

_WORTH_A_THREAD = 1 << 19  # multiply-adds
_WIDE = 1024


class _Left(NamedTuple):
    """The axes of `layout` from `rows` up to `inner` act as rows, from the `first` on."""

    layout: Layout
    rows: int
    inner: int
    first: int = 0


def product_tasks(node: Node, threads: int) -> list[Task]:
    layout, y = map(layout_of, node.operands)
    ndim = len(layout.shape)
    x = _Left(layout, node.params.get("rows", ndim - 2), node.params.get("inner", ndim - 1))
    if node.params["transposed"]:
        *stack, down, across = range(len(y.shape))
        y = y.viewed(primitives.transpose, axes=(*stack, across, down))
    result = layout_of(node)
    *stack, rows, columns = node.shape
    parts = min(threads, node.size * y.shape[-2] // _WORTH_A_THREAD)
    if prod(stack) >= parts:
        items = enumerate(spans(prod(stack), parts))
        return [Task(*_call(x, y, result, part), *span) for part, span in items]

    # Whoever has a row needs all of `y`, and must pack it. That matters when the rows are few.
    tile_rows, tile_columns = tile_shape()
    many_rows = rows >= PANEL_ROWS // 2 * parts
    if rows >= columns or many_rows or columns <= tile_columns:
        cuts = _cuts(rows, tile_rows, parts)
        pieces = [
            (x._replace(first=cut.start), y, _part(result, (..., cut, slice(None)))) for cut in cuts
        ]
    else:
        keys = [(..., slice(None), cut) for cut in _cuts(columns, tile_columns, parts)]
        pieces = [(x, _part(y, key), _part(result, key)) for key in keys]
    return [Task(*_call(*piece, part), 0, prod(stack)) for part, piece in enumerate(pieces)]


def _cuts(size: int, tile: int, parts: int) -> list[slice]:
    return [slice(first * tile, last * tile) for first, last in spans(-(-size // tile), parts)]


def _part(layout: Layout, key: object) -> Layout:
    return layout.viewed(primitives.basic_slice, key=key)


def _call(left: _Left, y: Layout, result: Layout, part: int) -> tuple[str, Arguments]:
    """A kernel and its block: the matrices, sizes, strides, and three offsets per stacked item."""
    x, dtype, stack = left.layout, result.base.dtype, result.shape[:-2]
    sizes = [*result.shape[-2:], y.shape[-2]]
    items = np.indices(stack).reshape(len(stack), prod(stack)).T
    strides = [
        matrix.over(stack + matrix.shape[own:]).strides[: len(stack)]
        for matrix, own in ((x, left.rows), (y, -2), (result, -2))
    ]
    offsets = (items @ np.array(strides, np.int64).T).ravel().tolist()

    axes = [*_axes(x, slice(left.rows, left.inner)), *_axes(x, slice(left.inner, None))]
    copy: Arguments = [0, 0, 0]
    if _is_worth_copying(left, *sizes[1:]):
        run, rows = PANEL_DEPTH + 1, -(-min(sizes[0], PANEL_ROWS) // LANES) * LANES
        axes = [1, 1, PANEL_ROWS, LANES, 0, 0, run * LANES, 1, 1, 1, 1, run, 0, 0, 0, LANES]
        copy = [x.strides[-1], Scratch(part, rows * run * dtype.itemsize)]
    steps = [*y.strides[-2:], result.strides[-2]]
    return calling("matmul", dtype, y.base.dtype), [
        x,
        y,
        result,
        *sizes,
        *steps,
        left.first,
        *axes,
        *copy,
        *offsets,
    ]


def _is_worth_copying(left: _Left, columns: int, inner: int) -> bool:
    """Whether it is a wide matrix, transposed: its columns would push each other out of cache."""
    x = left.layout
    is_transposed = left.rows == len(x.shape) - 2 == left.inner - 1 and x.strides[-2] == 1
    return is_transposed and x.strides[-1] >= _WIDE and min(columns, inner) >= PANEL_DEPTH // 2


def _axes(x: Layout, which: slice) -> list[int]:
    spare = MOST_FOLDED_AXES - len(x.shape[which])
    return [*[1] * spare, *x.shape[which], *[0] * spare, *x.strides[which]]
