"""Lowers a matrix product: splits it among threads, by stack, by rows or by columns."""

from math import prod
from typing import NamedTuple

import numpy as np

from nnkit.backends.cpu.target import LANES, PANEL_DEPTH, PANEL_ROWS, tile_shape
from nnkit.backends.cpu.tasks import Axis, MatmulArgs, Scratch, Task, calling, spans
from nnkit.graph import primitives
from nnkit.graph.ir import Node
from nnkit.graph.layouts import Layout, layout_of
from nnkit.graph.schedule.memory import round_up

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

    # A thread that takes rows must pack all of `y`. That matters when the rows are few.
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


def _call(left: _Left, y: Layout, result: Layout, part: int) -> tuple[str, MatmulArgs]:
    x, dtype, (*stack, rows, columns) = left.layout, result.base.dtype, result.shape
    items = np.indices(stack).reshape(len(stack), prod(stack)).T

    def offsets(matrix: Layout, own: int) -> list[int]:
        strides = matrix.over((*stack, *matrix.shape[own:])).strides[: len(stack)]
        return list((items @ np.array(strides, np.int64)).tolist())

    axes, copied, copy = [*zip(x.shape, x.strides, strict=True)], 0, Scratch(0, 0)
    row_axes, inner_axes = axes[left.rows : left.inner], axes[left.inner :]
    if _is_worth_copying(left, columns, y.shape[-2]):
        run, height = PANEL_DEPTH + 1, round_up(min(rows, PANEL_ROWS), LANES)
        row_axes, inner_axes = [(PANEL_ROWS, run * LANES), (LANES, 1)], [(run, LANES)]
        copied, copy = x.strides[-1], Scratch(part, height * run * dtype.itemsize)
    return calling("matmul", dtype, y.base.dtype), MatmulArgs(
        x=x,
        y=y,
        result=result,
        x_offsets=offsets(x, left.rows),
        y_offsets=offsets(y, -2),
        result_offsets=offsets(result, -2),
        rows=rows,
        columns=columns,
        inner=y.shape[-2],
        y_down=y.strides[-2],
        y_across=y.strides[-1],
        result_down=result.strides[-2],
        first_row=left.first,
        row_axes=[Axis(*axis) for axis in row_axes[::-1] or [(1, 0)]],
        inner_axes=[Axis(*axis) for axis in inner_axes[::-1] or [(1, 0)]],
        copied_across=copied,
        copy=copy,
    )


def _is_worth_copying(left: _Left, columns: int, inner: int) -> bool:
    """Whether `x` is a wide matrix, transposed, whose columns would evict each other from cache."""
    x = left.layout
    is_transposed = left.rows == len(x.shape) - 2 == left.inner - 1 and x.strides[-2] == 1
    return is_transposed and x.strides[-1] >= _WIDE and min(columns, inner) >= PANEL_DEPTH // 2
