"""The kernel for matrix products. `products.py` lays out its argument block.

It packs at most a panel of the right operand, and keeps a tile of sums in registers. The left
operand is read where it lies, through tables of positions, so it may be a convolution's windows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from numba.core import cgutils

from nnkit.backends.cpu.llvm.casts import cast
from nnkit.backends.cpu.llvm.intrinsics import inlined, intrinsic
from nnkit.backends.cpu.llvm.memory import (
    address,
    advance,
    count_from,
    emit_advance,
    emit_load,
    emit_load_i64,
    emit_prefetch,
    emit_splat,
    emit_store,
    gather,
    load,
    load_i64,
    new_band,
    size_of,
    store,
)
from nnkit.backends.cpu.llvm.vectors import (
    INDEX,
    Builder,
    Value,
    Vector,
    least,
    rolled_loop,
    vector_type,
)
from nnkit.backends.cpu.target import LANES, PANEL_DEPTH, PANEL_ROWS, tile_shape
from nnkit.graph.schedule.memory import ALIGNMENT

TILE_ROWS, TILE_COLUMNS = tile_shape()
_BURST = 16  # turns between two requests for the next panel; memory keeps about that pace


def clamped(builder: Builder, row: Value, rows: Value) -> Value:
    """Rows past the end repeat the last one, so that edges need no code of their own."""
    return least(builder, row, builder.sub(rows, INDEX(1)))


class _NextPanel:
    """Asks for its columns, which lie `step` apart, while this one is in use. 0 asks for none.

    With few rows, a product would otherwise wait for memory and compute by turns.
    """

    def __init__(self, builder: Builder, dtype: str, start: Value, step: Value) -> None:
        self.builder, self.dtype, self.start, self.step = builder, dtype, start, step
        self.asked = cgutils.alloca_once(builder, INDEX)
        none = builder.icmp_signed("==", step, INDEX(0))
        builder.store(builder.select(none, INDEX(TILE_COLUMNS), INDEX(0)), self.asked)

    @contextmanager
    def during(self, depth: Value) -> Iterator[Value]:
        """The loop along a panel."""
        builder = self.builder
        burst = builder.select(self._is_wanted(), INDEX(_BURST), depth)
        with rolled_loop(builder, INDEX(0), depth, burst) as start:
            with builder.if_then(self._is_wanted()):
                self._ask()
            stop = least(builder, builder.add(start, burst), depth)
            with rolled_loop(builder, start, stop, INDEX(1)) as index:
                yield index

    def _is_wanted(self) -> Value:
        return self.builder.icmp_signed("<", self.builder.load(self.asked), INDEX(TILE_COLUMNS))

    def _ask(self) -> None:
        builder, size = self.builder, size_of(self.dtype)
        for _ in range(2 if size < 4 else 1):
            column = builder.load(self.asked)
            for row in range(0, PANEL_DEPTH, ALIGNMENT // size):
                position = builder.add(builder.mul(column, self.step), INDEX(row))
                emit_prefetch(builder, self.dtype, self.start, position)
            builder.store(builder.add(column, INDEX(1)), self.asked)


def _emit_strip(
    vectors: int,
    builder: Builder,
    dtype: str,
    x: Value,
    downs: Value,
    acrosses: Value,
    panel: Value,
    panel_down: Value,
    result: Value,
    result_down: Value,
    rows: Value,
    depth: Value,
    width: Value,
    resume: Value,
    stored: str,
    ahead: Value,
    ahead_step: Value,
) -> None:
    """Multiplies `x` by a panel, tile by tile. With `resume`, adds to what the result holds.

    An element of `x` lies at its row's entry in `downs` plus its column's in `acrosses`.
    """
    cells = [(row, vector * LANES) for row in range(TILE_ROWS) for vector in range(vectors)]
    zero, upcoming = (
        Vector.constant(builder, dtype, 0),
        _NextPanel(builder, stored, ahead, ahead_step),
    )
    sums = {cell: cgutils.alloca_once(builder, zero.value.type) for cell in cells}
    resumes = builder.icmp_signed("!=", resume, INDEX(0))

    def total(cell: tuple[int, int]) -> Vector:
        return zero.holding(builder.load(sums[cell]))

    with rolled_loop(builder, INDEX(0), rows, INDEX(TILE_ROWS)) as top:
        actual = [clamped(builder, builder.add(top, INDEX(n)), rows) for n in range(TILE_ROWS)]
        starts = [emit_advance(builder, dtype, x, emit_load_i64(builder, downs, n)) for n in actual]

        def in_result(row: int, column: int) -> tuple[Value, Value, Value]:
            position = builder.add(builder.mul(actual[row], result_down), INDEX(column))
            return result, position, builder.sub(width, INDEX(column))

        for cell in cells:
            builder.store(zero.value, sums[cell])
        with builder.if_then(resumes):
            for cell in cells:
                emit_prefetch(builder, dtype, *in_result(*cell)[:2])
        with upcoming.during(depth) as index:
            along, below = emit_load_i64(builder, acrosses, index), builder.mul(index, panel_down)
            for row, column in cells:
                left = emit_splat(builder, dtype, starts[row], along)
                position = builder.add(below, INDEX(column))
                right = emit_load(builder, dtype, panel, position, INDEX(LANES))
                builder.store(
                    left.multiply_add(right, total((row, column))).value, sums[row, column]
                )
        with builder.if_then(resumes):
            for cell in cells:
                earlier = emit_load(builder, dtype, *in_result(*cell))
                builder.store((earlier + total(cell)).value, sums[cell])
        for cell in cells:
            emit_store(total(cell), *in_result(*cell))


wide_strip = intrinsic(partial(_emit_strip, TILE_COLUMNS // LANES))
narrow_strip = intrinsic(partial(_emit_strip, 1))


__all__ = ["matmul"]

_STAYS_IN_CACHE = 1 << 16  # elements

# The args, after its three matrices. The rows and the columns of `x` are each four axes: their
# sizes, then their strides.
_ROWS, _COLUMNS, _INNER, _Y_DOWN, _Y_ACROSS, _RESULT_DOWN, _FIRST_ROW = range(6, 13)
_ROW_AXES, _INNER_AXES = 13, 21
# Unless the first of these is 0, a transposed `x` is copied to scratch memory piece by piece. They
# are the stride of its columns and that memory; the axes above then describe a copied piece.
_COPIED_ACROSS, _COPY, _ITEMS = 29, 30, 32


@intrinsic
def _new_panel(builder: Builder, dtype: str) -> Value:
    vectors = PANEL_DEPTH * TILE_COLUMNS // LANES
    return builder.ptrtoint(cgutils.alloca_once(builder, vector_type(dtype), vectors), INDEX)


_cast = intrinsic(cast)
_are_same = intrinsic(lambda first, second: INDEX(int(first == second)))


@intrinsic
def _transpose_square(
    builder: Builder,
    dtype: str,
    stored: str,
    y: Value,
    stride: Value,
    rows: Value,
    count: Value,
    panel: Value,
) -> None:
    starts = [builder.mul(clamped(builder, INDEX(row), rows), stride) for row in range(LANES)]
    square = [cast(emit_load(builder, stored, y, start, count), dtype) for start in starts]
    half = LANES // 2
    zips = [[start + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for start in (0, half)]
    for _ in range(LANES.bit_length() - 1):  # each perfect shuffle rotates the index by one bit
        square = [square[n].shuffle(picks, square[n + half]) for n in range(half) for picks in zips]
    for row, values in enumerate(square):
        emit_store(values, panel, INDEX(row * TILE_COLUMNS), INDEX(LANES))


@inlined
def _pack(
    dtype: str, stored: str, y: int, down: int, across: int, depth: int, width: int, panel: int
) -> None:
    for column in range(0, width, LANES):
        rest = width - column
        if down == 1 and across != 1:
            for row in range(0, depth, LANES):
                origin = advance(stored, y, column * across + row)
                target = advance(dtype, panel, row * TILE_COLUMNS + column)
                _transpose_square(dtype, stored, origin, across, rest, depth - row, target)
        else:
            for row in range(depth):
                if across == 1:
                    values = load(stored, y, row * down + column, rest)
                else:
                    values = gather(stored, y, row * down + column * across, across, rest)
                store(_cast(values, dtype), panel, row * TILE_COLUMNS + column, LANES)


@inlined
def _copy_piece(dtype: str, x: int, across: int, height: int, depth: int, copy: int) -> None:
    """Each vector's worth of rows gets a run of its own, a little longer than a panel is deep."""
    for column in range(depth):
        for row in range(0, height, LANES):
            values = load(dtype, x, column * across + row, height - row)
            store(values, copy, row * (PANEL_DEPTH + 1) + column * LANES, LANES)


@inlined
def _list_positions(args: int, axes: int, start: int, count: int, table: int) -> None:
    """Where `count` elements lie, from element `start` on, of four axes in row-major order."""
    length, stride, done = load_i64(args, axes + 3), load_i64(args, axes + 7), 0
    while done < count:
        inner, position = start + done, 0
        if inner >= length:
            outer, inner = divmod(inner, length)
            for axis in (axes + 2, axes + 1, axes):
                outer, index = divmod(outer, load_i64(args, axis))
                position += index * load_i64(args, axis + 4)
        run = min(length - inner, count - done)
        for n in range(0, run, LANES):
            store(count_from(position + (inner + n) * stride, stride), table, done + n, LANES)
        done += run


@inlined
def _matrices(dtype: str, stored: str, args: int, arrays: int, item: int) -> tuple[int, int, int]:
    """The addresses of both operands and the result, for one item of a stack."""
    offsets = _ITEMS + 3 * item
    return (
        advance(dtype, address(arrays, args, 0), load_i64(args, offsets)),
        advance(stored, address(arrays, args, 2), load_i64(args, offsets + 1)),
        advance(dtype, address(arrays, args, 4), load_i64(args, offsets + 2)),
    )


@inlined
def matmul(dtype: str, stored: str, args: int, arrays: int, first: int, last: int) -> int:
    """`stored` is the dtype of the right operand."""
    rows, columns, inner = load_i64(args, _ROWS), load_i64(args, _COLUMNS), load_i64(args, _INNER)
    down, across, below = (
        load_i64(args, _Y_DOWN),
        load_i64(args, _Y_ACROSS),
        load_i64(args, _RESULT_DOWN),
    )
    is_compact = inner * abs(down) <= PANEL_DEPTH * TILE_COLUMNS
    in_place = across == _are_same(dtype, stored) == 1 and (is_compact or rows <= 2 * TILE_ROWS)
    scratch, downs, acrosses = _new_panel(dtype), new_band(), new_band()
    ahead_step = across if down == 1 and inner * columns > _STAYS_IN_CACHE else 0
    copied = load_i64(args, _COPIED_ACROSS)
    for item in range(first, last):
        matrix, y, result = _matrices(dtype, stored, args, arrays, item)
        x = address(arrays, args, _COPY) if copied else matrix
        for top in range(0, rows, PANEL_ROWS):
            height = min(rows - top, PANEL_ROWS)
            row = load_i64(args, _FIRST_ROW) + top
            _list_positions(args, _ROW_AXES, 0 if copied else row, height, downs)
            for done in range(0, inner, PANEL_DEPTH):
                depth = min(inner - done, PANEL_DEPTH)
                _list_positions(args, _INNER_AXES, 0 if copied else done, depth, acrosses)
                if copied:
                    piece = advance(dtype, matrix, row + done * copied)
                    _copy_piece(dtype, piece, copied, height, depth, x)
                for column in range(0, columns, TILE_COLUMNS):
                    width = min(columns - column, TILE_COLUMNS)
                    panel, step = advance(stored, y, done * down + column * across), down
                    ahead = stored, advance(stored, panel, TILE_COLUMNS * across), ahead_step
                    if width < TILE_COLUMNS or not in_place:
                        _pack(dtype, stored, panel, down, across, depth, width, scratch)
                        panel, step = scratch, TILE_COLUMNS
                    target = advance(dtype, result, top * below + column), below
                    operands = dtype, x, downs, acrosses, panel, step
                    given = operands + target + (height, depth, width, done) + ahead
                    if width > LANES:
                        wide_strip(*given)
                    else:
                        narrow_strip(*given)
    return 0
