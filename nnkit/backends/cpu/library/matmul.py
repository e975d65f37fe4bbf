"""Kernels for matrix products. `products.py` lays out their argument blocks.

Large products go to BLAS. For the others, BLAS spends much of its time on entry and on packing both
operands, so this kernel packs only a panel of the right one, and keeps a tile of sums in registers.
"""

from functools import partial

from llvmlite import ir
from numba.core import cgutils

from nnkit.backends.cpu.library.lanes import INDEX, Builder, Lanes, Value, call_llvm, vector_type
from nnkit.backends.cpu.library.lifting import lifted, native
from nnkit.backends.cpu.library.memory import (
    POINTER,
    address,
    emit_load,
    emit_splat,
    emit_store,
    gather,
    load,
    size_of,
    store,
    word,
)
from nnkit.backends.cpu.target import LANES, tile_shape

__all__ = ["blas_matmul", "matmul"]

_ROWS, _COLUMNS = tile_shape()
_DEPTH = 256  # of a panel, which then fits the first-level cache


@lifted
def _new_panel(builder: Builder, dtype: str) -> Value:
    panel = cgutils.alloca_once(builder, vector_type(dtype), size=_DEPTH * _COLUMNS // LANES)
    panel.align = 64
    return builder.ptrtoint(panel, INDEX)


@lifted
def _advance(builder: Builder, dtype: str, start: Value, elements: Value) -> Value:
    return builder.add(start, builder.mul(elements, INDEX(size_of(dtype))))


def _row_start(builder: Builder, row: int, rows: Value, stride: Value) -> Value:
    """Rows past the end repeat the last one, so that edges need no code of their own."""
    last = builder.sub(rows, INDEX(1))
    return builder.mul(call_llvm(builder, "llvm.smin.i64", INDEX, INDEX(row), last), stride)


@lifted
def _transpose_square(
    builder: Builder,
    dtype: str,
    source: Value,
    stride: Value,
    rows: Value,
    columns: Value,
    panel: Value,
) -> None:
    square = [
        emit_load(builder, dtype, source, _row_start(builder, row, rows, stride), columns)
        for row in range(LANES)
    ]
    half = LANES // 2
    zips = [[start + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for start in (0, half)]
    for _ in range(LANES.bit_length() - 1):  # each perfect shuffle rotates one bit of the index
        square = [
            square[row].shuffle(picks, square[row + half]) for row in range(half) for picks in zips
        ]
    for row, values in enumerate(square):
        emit_store(values, panel, INDEX(row * _COLUMNS), INDEX(LANES))


@native
def _pack(dtype: str, y: int, down: int, across: int, depth: int, width: int, panel: int) -> None:
    for column in range(0, width, LANES):
        if down == 1 and across != 1:
            for row in range(0, depth, LANES):
                source = _advance(dtype, y, column * across + row)
                target = _advance(dtype, panel, row * _COLUMNS + column)
                _transpose_square(dtype, source, across, width - column, depth - row, target)
        else:
            for row in range(depth):
                if across == 1:
                    values = load(dtype, y, row * down + column, width - column)
                else:
                    values = gather(dtype, y, row * down + column * across, across, width - column)
                store(values, panel, row * _COLUMNS + column, LANES)


def _emit_tile(
    vectors: int,
    builder: Builder,
    dtype: str,
    x: Value,
    down: Value,
    across: Value,
    panel: Value,
    depth: Value,
    result: Value,
    stride: Value,
    height: Value,
    width: Value,
    resume: Value,
) -> None:
    """Multiplies a few rows of `x` by the panel. With `resume`, adds to what the result holds."""
    cells = [(row, vector * LANES) for row in range(_ROWS) for vector in range(vectors)]
    zero = Lanes.constant(builder, dtype, 0)
    sums = {cell: cgutils.alloca_once_value(builder, zero.value) for cell in cells}

    def in_result(row: int, column: int) -> tuple[Value, Value, Value]:
        position = builder.add(_row_start(builder, row, height, stride), INDEX(column))
        return result, position, builder.sub(width, INDEX(column))

    with builder.if_then(builder.icmp_signed("!=", resume, INDEX(0))):
        for cell in cells:
            builder.store(emit_load(builder, dtype, *in_result(*cell)).value, sums[cell])
    starts = [_row_start(builder, row, height, down) for row in range(_ROWS)]
    with cgutils.for_range(builder, depth) as loop:
        along, packed = builder.mul(loop.index, across), builder.mul(loop.index, INDEX(_COLUMNS))
        for row, column in cells:
            left = emit_splat(builder, dtype, x, builder.add(starts[row], along))
            right = emit_load(
                builder, dtype, panel, builder.add(packed, INDEX(column)), INDEX(LANES)
            )
            total = zero.holding(builder.load(sums[row, column]))
            builder.store(left.multiply_add(right, total).value, sums[row, column])
    for cell in cells:
        emit_store(zero.holding(builder.load(sums[cell])), *in_result(*cell))


_wide_tile, _narrow_tile = (lifted(partial(_emit_tile, count)) for count in (_COLUMNS // LANES, 1))


@native
def _operand(dtype: str, block: int, arrays: int, which: int, item: int) -> int:
    """The address of one of the three matrices, for one item of a stack."""
    start: int = _advance(
        dtype, address(arrays, block, 2 * which), word(block, 15 + 3 * item + which)
    )
    return start


@native
def matmul(dtype: str, block: int, arrays: int, first: int, last: int) -> int:
    rows, columns, inner = word(block, 6), word(block, 7), word(block, 8)
    x_down, x_across, y_down, y_across = (
        word(block, 9),
        word(block, 10),
        word(block, 11),
        word(block, 12),
    )
    stride = word(block, 13)
    panel = _new_panel(dtype)
    for item in range(first, last):
        x, y = _operand(dtype, block, arrays, 0, item), _operand(dtype, block, arrays, 1, item)
        result = _operand(dtype, block, arrays, 2, item)
        for done in range(0, inner, _DEPTH):
            depth = min(inner - done, _DEPTH)
            for column in range(0, columns, _COLUMNS):
                width = min(columns - column, _COLUMNS)
                corner = _advance(dtype, y, done * y_down + column * y_across)
                _pack(dtype, corner, y_down, y_across, depth, width, panel)
                for row in range(0, rows, _ROWS):
                    left = _advance(dtype, x, row * x_down + done * x_across)
                    target = _advance(dtype, result, row * stride + column)
                    height = rows - row
                    if width > LANES:
                        _wide_tile(
                            dtype,
                            left,
                            x_down,
                            x_across,
                            panel,
                            depth,
                            target,
                            stride,
                            height,
                            width,
                            done,
                        )
                    else:
                        _narrow_tile(
                            dtype,
                            left,
                            x_down,
                            x_across,
                            panel,
                            depth,
                            target,
                            stride,
                            height,
                            width,
                            done,
                        )
    return 0


@lifted
def _gemm(builder: Builder, dtype: str, block: Value, x: Value, y: Value, result: Value) -> None:
    """Fortran's matrices are the transposes of ours, so it computes `y.T @ x.T`."""

    def field(position: int) -> Value:  # its low bytes are the character or int that BLAS reads
        return builder.inttoptr(builder.add(block, INDEX(8 * position)), POINTER)

    one, zero = (
        builder.inttoptr(
            builder.ptrtoint(
                cgutils.alloca_once_value(builder, vector_type(dtype).element(n)), INDEX
            ),
            POINTER,
        )
        for n in (1, 0)
    )
    x, y, result = (builder.inttoptr(matrix, POINTER) for matrix in (x, y, result))
    rows, columns, inner, x_order, x_stride, y_order, y_stride, stride = map(field, range(6, 14))
    arguments = [
        y_order,
        x_order,
        columns,
        rows,
        inner,
        one,
        y,
        y_stride,
        x,
        x_stride,
        zero,
        result,
        stride,
    ]
    signature = ir.FunctionType(ir.VoidType(), [POINTER] * len(arguments))
    builder.call(
        builder.inttoptr(builder.load(field(14), typ=INDEX), signature.as_pointer()), arguments
    )


@native
def blas_matmul(dtype: str, block: int, arrays: int, first: int, last: int) -> int:
    for item in range(first, last):
        x, y = _operand(dtype, block, arrays, 0, item), _operand(dtype, block, arrays, 1, item)
        _gemm(dtype, block, x, y, _operand(dtype, block, arrays, 2, item))
    return 0
