"""Lowers a matrix product. Its kernel splits it among threads, by stack, by rows or by columns."""

from math import prod

from nnkit.backends.cpu.target import LANES, PANEL_DEPTH, PANEL_ROWS
from nnkit.backends.cpu.tasks import Axis, MatmulArgs, Scratch, StackAxis, Task, calling, parts_for
from nnkit.graph import primitives
from nnkit.graph.ir import Node
from nnkit.graph.layouts import Layout, layout_of
from nnkit.graph.sizes import exceeds

_WORTH_A_THREAD = 1 << 19  # multiply-adds
_WIDE = 1024


def product_task(node: Node, threads: int) -> Task:
    (x, y), result = map(layout_of, node.operands), layout_of(node)
    first_row = node.params.get("rows", len(x.shape) - 2)
    first_inner = node.params.get("inner", len(x.shape) - 1)
    if node.params["transposed"]:
        *leading, down, across = range(len(y.shape))
        y = y.viewed(primitives.transpose, axes=(*leading, across, down))
    (*stack, rows, columns), inner = node.shape, y.shape[-2]

    def along_stack(matrix: Layout, own: int) -> tuple[int, ...]:
        return matrix.over((*stack, *matrix.shape[own:])).strides[: len(stack)]

    strides = along_stack(x, first_row), along_stack(y, -2), result.strides
    axes, copied, copy_bytes = [*map(Axis, x.shape, x.strides)], 0, 0
    row_axes, inner_axes = axes[first_row:first_inner], axes[first_inner:]
    if len(row_axes) == len(inner_axes) == 1 and _is_worth_copying(x, columns, inner):
        run = PANEL_DEPTH + 1
        row_axes, inner_axes = [Axis(PANEL_ROWS, run * LANES), Axis(LANES, 1)], [Axis(run, LANES)]
        copied, copy_bytes = x.strides[-1], PANEL_ROWS * run * node.dtype.itemsize
    parts = parts_for(threads, node.size * inner // _WORTH_A_THREAD)
    args = MatmulArgs(
        x=x,
        y=y,
        result=result,
        items=prod(stack),
        stack_axes=[*map(StackAxis, stack, *strides)][::-1],
        rows=rows,
        columns=columns,
        inner=inner,
        y_down=y.strides[-2],
        y_across=y.strides[-1],
        row_axes=row_axes[::-1] or [Axis(1, 0)],
        inner_axes=inner_axes[::-1] or [Axis(1, 0)],
        parts=parts,
        copied_across=copied,
        copy=Scratch(copy_bytes),
    )
    return Task(calling("matmul", node.dtype, y.base.dtype), args, parts, parts)


def _is_worth_copying(x: Layout, columns: int, inner: int) -> bool:
    """Whether `x` is a wide matrix, transposed, whose columns would evict each other from cache."""
    least = PANEL_DEPTH // 2 - 1
    return (
        x.strides[-2] == 1
        and x.strides[-1] >= _WIDE
        and all(exceeds(n, least) for n in (columns, inner))
    )
