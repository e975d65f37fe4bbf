"""Kernels for matrix products. `products.py` lays out their argument blocks.

Large products go to BLAS. On the others, BLAS spends much of its time on entry and on packing both
operands. This kernel packs at most a panel of the right one, and keeps a tile of sums in registers.
"""

from functools import partial

from llvmlite import ir
from numba.core import cgutils

from nnkit.backends.cpu.library import memory
from nnkit.backends.cpu.library.lanes import INDEX, Builder, Lanes, Value, call_llvm, vector_type
from nnkit.backends.cpu.library.lifting import lifted, native
from nnkit.backends.cpu.library.memory import (
    address,
    emit_load,
    emit_store,
    gather,
    load,
    store,
    word,
)
from nnkit.backends.cpu.target import LANES, tile_shape

__all__ = ["blas_matmul", "matmul"]

_TILE_ROWS, _TILE_COLUMNS = tile_shape()
_PANEL_DEPTH = 256  # a panel then fits the first-level cache

# The block, after its three matrices. For BLAS, each pair of strides is a flag and a stride.
_ROWS, _COLUMNS, _INNER, _X_DOWN, _X_ACROSS, _Y_DOWN, _Y_ACROSS, _RESULT_DOWN = range(6, 14)
_GEMM, _ITEMS = 14, 15


@lifted
def _new_panel(builder: Builder, dtype: str) -> Value:
    vectors = _PANEL_DEPTH * _TILE_COLUMNS // LANES
    return builder.ptrtoint(cgutils.alloca_once(builder, vector_type(dtype), vectors), INDEX)


@lifted
def _advance(builder: Builder, dtype: str, start: Value, elements: Value) -> Value:
    return builder.add(start, builder.mul(elements, INDEX(memory.size_of(dtype))))


def _clamped(builder: Builder, row: Value, rows: Value) -> Value:
    """Rows past the end repeat the last one, so that edges need no code of their own."""
    return call_llvm(builder, "llvm.smin.i64", INDEX, row, builder.sub(rows, INDEX(1)))


@lifted
def _transpose_square(
    builder: Builder, dtype: str, y: Value, stride: Value, rows: Value, count: Value, panel: Value
) -> None:
    starts = [builder.mul(_clamped(builder, INDEX(row), rows), stride) for row in range(LANES)]
    square = [emit_load(builder, dtype, y, start, count) for start in starts]
    half = LANES // 2
    zips = [[start + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for start in (0, half)]
    for _ in range(LANES.bit_length() - 1):  # each perfect shuffle rotates the index by one bit
        square = [square[n].shuffle(picks, square[n + half]) for n in range(half) for picks in zips]
    for row, values in enumerate(square):
        emit_store(values, panel, INDEX(row * _TILE_COLUMNS), INDEX(LANES))


@native
def _pack(dtype: str, y: int, down: int, across: int, depth: int, width: int, panel: int) -> None:
    for column in range(0, width, LANES):
        if down == 1 and across != 1:
            for row in range(0, depth, LANES):
                source = _advance(dtype, y, column * across + row)
                target = _advance(dtype, panel, row * _TILE_COLUMNS + column)
                _transpose_square(dtype, source, across, width - column, depth - row, target)
        else:
            for row in range(depth):
                if across == 1:
                    values = load(dtype, y, row * down + column, width - column)
                else:
                    values = gather(dtype, y, row * down + column * across, across, width - column)
                store(values, panel, row * _TILE_COLUMNS + column, LANES)


def _emit_strip(
    vectors: int,
    builder: Builder,
    dtype: str,
    block: Value,
    x: Value,
    panel: Value,
    panel_down: Value,
    result: Value,
    depth: Value,
    width: Value,
    resume: Value,
) -> None:
    """Multiplies `x` by a panel, tile by tile. With `resume`, adds to what the result holds."""
    fields = _ROWS, _X_DOWN, _X_ACROSS, _RESULT_DOWN
    rows, down, across, result_down = (memory.emit_word(builder, block, INDEX(n)) for n in fields)
    cells = [(row, vector * LANES) for row in range(_TILE_ROWS) for vector in range(vectors)]
    zero = Lanes.constant(builder, dtype, 0)
    sums = {cell: cgutils.alloca_once(builder, zero.value.type) for cell in cells}

    with cgutils.for_range_slice(builder, INDEX(0), rows, INDEX(_TILE_ROWS)) as (top, _):
        actual = [_clamped(builder, builder.add(top, INDEX(n)), rows) for n in range(_TILE_ROWS)]

        def in_result(row: int, column: int) -> tuple[Value, Value, Value]:
            position = builder.add(builder.mul(actual[row], result_down), INDEX(column))
            return result, position, builder.sub(width, INDEX(column))

        for cell in cells:
            builder.store(zero.value, sums[cell])
        with builder.if_then(builder.icmp_signed("!=", resume, INDEX(0))):
            for cell in cells:
                builder.store(emit_load(builder, dtype, *in_result(*cell)).value, sums[cell])
        with cgutils.for_range(builder, depth) as loop:
            along, below = builder.mul(loop.index, across), builder.mul(loop.index, panel_down)
            for row, column in cells:
                position = builder.add(builder.mul(actual[row], down), along)
                left = memory.emit_splat(builder, dtype, x, position)
                right = emit_load(
                    builder, dtype, panel, builder.add(below, INDEX(column)), INDEX(LANES)
                )
                total = zero.holding(builder.load(sums[row, column]))
                builder.store(left.multiply_add(right, total).value, sums[row, column])
        for cell in cells:
            emit_store(zero.holding(builder.load(sums[cell])), *in_result(*cell))


_wide_strip = lifted(partial(_emit_strip, _TILE_COLUMNS // LANES))
_narrow_strip = lifted(partial(_emit_strip, 1))


@native
def _matrices(dtype: str, block: int, arrays: int, item: int) -> tuple[int, int, int]:
    """The addresses of both operands and the result, for one item of a stack."""
    offsets = _ITEMS + 3 * item
    return (
        _advance(dtype, address(arrays, block, 0), word(block, offsets)),
        _advance(dtype, address(arrays, block, 2), word(block, offsets + 1)),
        _advance(dtype, address(arrays, block, 4), word(block, offsets + 2)),
    )


@native
def matmul(dtype: str, block: int, arrays: int, first: int, last: int) -> int:
    columns, inner = word(block, _COLUMNS), word(block, _INNER)
    down, across = word(block, _Y_DOWN), word(block, _Y_ACROSS)
    is_compact = across == 1 and inner * abs(down) <= _PANEL_DEPTH * _TILE_COLUMNS
    scratch = _new_panel(dtype)
    for item in range(first, last):
        x, y, result = _matrices(dtype, block, arrays, item)
        for done in range(0, inner, _PANEL_DEPTH):
            depth = min(inner - done, _PANEL_DEPTH)
            left = _advance(dtype, x, done * word(block, _X_ACROSS))
            for column in range(0, columns, _TILE_COLUMNS):
                width = min(columns - column, _TILE_COLUMNS)
                panel, step = _advance(dtype, y, done * down + column * across), down
                if width < _TILE_COLUMNS or not is_compact:
                    _pack(dtype, panel, down, across, depth, width, scratch)
                    panel, step = scratch, _TILE_COLUMNS
                target = _advance(dtype, result, column)
                if width > LANES:
                    _wide_strip(dtype, block, left, panel, step, target, depth, width, done)
                else:
                    _narrow_strip(dtype, block, left, panel, step, target, depth, width, done)
    return 0


@lifted
def _gemm(builder: Builder, dtype: str, block: Value, x: Value, y: Value, result: Value) -> None:
    """Fortran's matrices are the transposes of ours, so it is asked for `y.T @ x.T`."""

    def field(position: int) -> Value:  # its low bytes are the character or int that BLAS reads
        return builder.add(block, INDEX(8 * position))

    def number(value: float) -> Value:
        stored = cgutils.alloca_once_value(builder, vector_type(dtype).element(value))
        return builder.ptrtoint(stored, INDEX)

    arguments = [
        *map(field, (_Y_DOWN, _X_DOWN, _COLUMNS, _ROWS, _INNER)),
        *(number(1), y, field(_Y_ACROSS), x, field(_X_ACROSS)),
        *(number(0), result, field(_RESULT_DOWN)),
    ]
    signature = ir.FunctionType(ir.VoidType(), [memory.POINTER] * len(arguments))
    gemm = builder.inttoptr(memory.emit_word(builder, block, INDEX(_GEMM)), signature.as_pointer())
    builder.call(gemm, [builder.inttoptr(argument, memory.POINTER) for argument in arguments])


@native
def blas_matmul(dtype: str, block: int, arrays: int, first: int, last: int) -> int:
    for item in range(first, last):
        x, y, result = _matrices(dtype, block, arrays, item)
        _gemm(dtype, block, x, y, result)
    return 0
