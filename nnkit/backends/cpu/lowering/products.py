"""Lowers a matrix product: picks its micro-kernel, and how that reads the left operand."""

from dataclasses import replace
from math import prod

from nnkit.backends.cpu.target import LANES, PANEL_DEPTH, PANEL_ROWS, dot_instructions
from nnkit.backends.cpu.tasks import (
    Axis,
    MatmulArgs,
    MatvecArgs,
    Scratch,
    StackAxis,
    Task,
    parts_for,
)
from nnkit.backends.plans import CPU_TARGET
from nnkit.graph import primitives
from nnkit.graph.dtypes import FLOAT32, DType, is_bfloat16
from nnkit.graph.ir import Node, Target
from nnkit.graph.layouts import Layout, layout_of
from nnkit.graph.passes.products import is_matvec
from nnkit.graph.primitives import RUN
from nnkit.graph.sizes import applied, exceeds

_WORTH_A_THREAD = 1 << 18  # multiply-adds
_WORTH_STREAMING = 1 << 14  # bytes of weights
_WIDE = 1024


def native_target() -> Target:
    return replace(CPU_TARGET, multiplies_bfloat16=bool(dot_instructions("bfloat16")))


def product_task(node: Node, threads: int) -> Task:
    (x, y), result = map(layout_of, node.operands[:2]), layout_of(node)
    if node.params["transposed"]:
        *leading, down, across = range(len(y.shape))
        y = y.viewed(primitives.transpose, axes=(*leading, across, down))
    return _tiled(node, x, y, result, threads)


def grouped_task(node: Node, threads: int) -> Task:
    """The groups are the innermost axis of a stack, along which two of the matrices stay put."""
    x, y, ends, result = map(layout_of, (*node.operands, node))

    def shared(matrix: Layout) -> Layout:
        spaced = matrix.viewed(primitives.basic_slice, key=(..., None, slice(None), slice(None)))
        return spaced.over((*ends.shape, *matrix.shape[-2:]))

    if node.params["cuts_rows"]:
        return _tiled(node, shared(x), y, shared(result), threads, "rows")
    return _tiled(node, shared(x), shared(y), result, threads, "inner")


def _tiled(node: Node, x: Layout, y: Layout, result: Layout, threads: int, cut: str = "") -> Task:
    first_row = node.params.get("rows", len(x.shape) - 2)
    first_inner = node.params.get("inner", len(x.shape) - 1)
    (*stack, rows, columns), inner = result.shape, y.shape[-2]

    def along_stack(matrix: Layout, own: int) -> tuple[int, ...]:
        return matrix.over((*stack, *matrix.shape[own:])).strides[: len(stack)]

    strides = along_stack(x, first_row), along_stack(y, -2), result.strides
    axes = [*map(Axis, x.shape, x.strides)]
    row_axes = axes[first_row:first_inner][::-1] or [Axis(1, 0)]
    inner_axes = axes[first_inner:][::-1] or [Axis(1, 0)]
    micro, copies = _micro_kernel(node, row_axes, inner_axes, inner)
    biases = [] if cut else [*map(layout_of, node.operands[2:])]
    copy_bytes = copies * PANEL_ROWS * (PANEL_DEPTH + 1) * _accumulator(node).itemsize
    work = prod(stack[:-1] if cut else stack) * rows * columns * inner
    parts = parts_for(threads, work // _WORTH_A_THREAD)
    narrows = is_bfloat16(node.dtype)
    sums_bytes = applied(_share_of_sums, node.size, inner, parts) if narrows else 0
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
        row_axes=row_axes,
        inner_axes=inner_axes,
        parts=parts,
        scratch=Scratch(copy_bytes + sums_bytes),
        copy_bytes=copy_bytes,
        x_scales=x,
        y_scales=y,
        bias=biases[0] if biases else y,
        adds_bias=len(biases),
        rectifies=int(node.params.get("rectifies", False)),
        narrows=int(narrows),
        ends=layout_of(node.operands[-1]),
    )
    options = f"{copies}, {cut!r}" if cut else copies
    return Task(f"kernel = matmul({micro}, {options})\n", args, parts, parts)


def _accumulator(node: Node) -> DType:
    return FLOAT32 if is_bfloat16(node.dtype) else node.dtype


def _share_of_sums(size: int, inner: int, parts: int) -> int:
    """In bytes. A product that is one panel deep keeps none."""
    return 4 * -(-size // parts) if inner > PANEL_DEPTH else 0


def _micro_kernel(node: Node, rows: list[Axis], inner: list[Axis], depth: int) -> tuple[str, bool]:
    """Its source, and whether `x` is copied for it. The axes are those of `x`, innermost first."""
    left, right, dtype = node.operands[0].dtype, node.operands[1].dtype, _accumulator(node)
    if is_bfloat16(left) and left == right and dot_instructions("bfloat16"):
        if inner[0].stride == 1 and (len(inner) == 1 or not exceeds(inner[0].size % 2, 0)):
            return "Pairs()", False
        if rows[0].stride == 1 and (len(rows) == 1 or exceeds(rows[0].size, LANES // 2 - 1)):
            return "Pairs()", True
    # The columns of a wide matrix, transposed, would evict each other from cache.
    is_wide = len(rows) == len(inner) == 1 and rows[0].stride == 1 and inner[0].stride >= _WIDE
    copies = is_wide and all(exceeds(n, PANEL_DEPTH // 2 - 1) for n in (node.shape[-1], depth))
    return f"MicroKernel('{dtype}', '{left}', '{right}')", copies


def quantized_task(node: Node, threads: int) -> Task:
    (x, x_scales, y, y_scales, *biases), result = map(layout_of, node.operands), layout_of(node)
    (rows, inner), (columns, row_bytes) = x.shape, y.shape
    kind = f"'{y.base.dtype}', '{y_scales.base.dtype}', {y_scales.shape[1] != 1}"
    if is_matvec(node):
        parts = parts_for(threads, columns * row_bytes // _WORTH_STREAMING)
        size = rows * -(-row_bytes // (4 * LANES)) * 16 * LANES
        given = columns, inner // RUN, row_bytes, parts, Scratch(size), size
        args = MatvecArgs(x, x_scales, y, y_scales, result, *given)
        return Task(f"kernel = matvec({kind}, {rows})\n", args, parts, parts)
    parts = parts_for(threads, node.size * inner // _WORTH_A_THREAD)
    tiled = MatmulArgs(
        x=x,
        y=y,
        result=result,
        items=1,
        stack_axes=[],
        rows=rows,
        columns=columns,
        inner=inner,
        y_down=1,
        y_across=row_bytes,
        row_axes=[Axis(rows, inner)],
        inner_axes=[Axis(inner, 1)],
        parts=parts,
        scratch=Scratch(0),
        copy_bytes=0,
        x_scales=x_scales,
        y_scales=y_scales,
        bias=biases[0] if biases else y,
        adds_bias=len(biases),
        rectifies=int(node.params.get("rectifies", False)),
        narrows=0,
        ends=y,
    )
    return Task(f"kernel = matmul(Bytes({kind}))\n", tiled, parts, parts)
