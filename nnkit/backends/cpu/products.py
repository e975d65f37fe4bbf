"""Shares a matrix product out among threads."""

from math import prod
from typing import NamedTuple

import numpy as np

from nnkit.backends.cpu.target import tile_shape
from nnkit.backends.cpu.tasks import Block, Task, calling, shared_out, spans
from nnkit.graph import primitives
from nnkit.graph.folding import MOST_FOLDED_AXES
from nnkit.graph.layouts import Layout, layout_of
from nnkit.graph.nodes import Node

_WORTH_A_THREAD = 1 << 19  # multiply-adds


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
        return shared_out(*_call(x, y, result), prod(stack), parts)

    # Whoever has a row needs all of `y`, and must pack it. That matters when the rows are few.
    tile_rows, tile_columns = tile_shape()
    many_rows = rows >= (64 if node.params["transposed"] else 8) * tile_rows * parts
    if rows >= columns or many_rows or columns <= tile_columns:
        cuts = _cuts(rows, tile_rows, parts)
        pieces = [
            (x._replace(first=cut.start), y, _part(result, (..., cut, slice(None)))) for cut in cuts
        ]
    else:
        keys = [(..., slice(None), cut) for cut in _cuts(columns, tile_columns, parts)]
        pieces = [(x, _part(y, key), _part(result, key)) for key in keys]
    return [Task(*_call(*piece), 0, prod(stack)) for piece in pieces]


def _cuts(size: int, tile: int, parts: int) -> list[slice]:
    return [slice(first * tile, last * tile) for first, last in spans(-(-size // tile), parts)]


def _part(layout: Layout, key: object) -> Layout:
    return layout.viewed(primitives.subarray, key=key)


def _call(left: _Left, y: Layout, result: Layout) -> tuple[str, Block]:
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
    steps = [*y.strides[-2:], result.strides[-2]]
    return calling("matmul", dtype), [x, y, result, *sizes, *steps, left.first, *axes, *offsets]


def _axes(x: Layout, which: slice) -> list[int]:
    spare = MOST_FOLDED_AXES - len(x.shape[which])
    return [*[1] * spare, *x.shape[which], *[0] * spare, *x.strides[which]]
