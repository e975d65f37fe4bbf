"""Implicit GEMM: a packed, register-tiled matrix product that reads its left operand in place.

It packs at most a panel of the right operand, and keeps a tile of sums in registers. The left
operand is read through tables of positions, so it may be a convolution's windows.
"""

from collections.abc import Iterator
from functools import partial

from nnkit.backends.cpu.llvm import memory
from nnkit.backends.cpu.llvm.builder import Int, Scalar, Variable, builder, do_loop, least, select
from nnkit.backends.cpu.llvm.casts import cast
from nnkit.backends.cpu.llvm.intrinsics import inlined, intrinsic
from nnkit.backends.cpu.llvm.memory import advance, load, load_i64, splat, store, unpack
from nnkit.backends.cpu.llvm.vectors import Vector
from nnkit.backends.cpu.target import LANES, PANEL_DEPTH, PANEL_ROWS, tile_shape
from nnkit.backends.cpu.tasks import Axis, MatmulArgs, StackAxis

__all__ = ["matmul"]

TILE_ROWS, TILE_COLUMNS = tile_shape()
_BURST = 16  # iterations between two prefetches of the next panel; memory keeps about that pace
_CACHE_LINE, _AXIS_BYTES = 64, 8 * len(Axis._fields)
_STACK_AXIS_BYTES = 8 * len(StackAxis._fields)
_STAYS_IN_CACHE = 1 << 16  # elements

_cast = intrinsic(lambda x, dtype: cast(x, dtype))
_are_same = intrinsic(lambda first, second: int(first == second))
_new_panel = intrinsic(lambda dtype: memory.on_stack(dtype, PANEL_DEPTH * TILE_COLUMNS))
_new_table = intrinsic(lambda: memory.on_stack("int64", max(PANEL_ROWS, PANEL_DEPTH) + LANES))


def _clamped(row: Int, rows: Scalar) -> Scalar:
    """Rows past the end repeat the last one, so that edges need no code of their own."""
    return least(row, rows - 1)


def _prefetching(
    depth: Scalar, dtype: str, ahead: Int, step: Int, done: Variable
) -> Iterator[Scalar]:
    """The loop along a panel. It prefetches the next panel's columns, counting them in `done`.

    With few rows, a product would otherwise wait for memory and compute by turns.
    """
    burst = select(done.get() < TILE_COLUMNS, _BURST, depth)
    for start in do_loop(0, depth, burst):
        with builder.if_then(done.get() < TILE_COLUMNS):
            for _ in range(2 if memory.size_of(dtype) < 4 else 1):
                for row in range(0, PANEL_DEPTH, _CACHE_LINE // memory.size_of(dtype)):
                    memory.prefetch(dtype, ahead, done.get() * step + row)
                done.set(done.get() + 1)
        yield from do_loop(start, least(start + burst, depth))


def _strip(
    vectors: int,
    dtype: str,
    x: Scalar,
    downs: Scalar,
    acrosses: Scalar,
    panel: Scalar,
    panel_down: Scalar,
    result: Scalar,
    result_down: Scalar,
    rows: Scalar,
    depth: Scalar,
    width: Scalar,
    resume: Scalar,
    stored: str,
    ahead: Scalar,
    ahead_step: Scalar,
) -> None:
    """The microkernel: multiplies `x` by a panel, tile by tile. With `resume`, it accumulates.

    An element of `x` lies at its row's entry in `downs` plus its column's in `acrosses`. The next
    panel's columns lie `ahead_step` apart; 0 turns prefetching off.
    """
    cells = [(row, vector * LANES) for row in range(TILE_ROWS) for vector in range(vectors)]
    prefetched = Variable(select(ahead_step == 0, TILE_COLUMNS, 0))
    for top in do_loop(0, rows, TILE_ROWS):
        actual = [_clamped(top + n, rows) for n in range(TILE_ROWS)]
        starts = [advance(dtype, x, load_i64(downs, row)) for row in actual]
        sums = {cell: Variable(Vector.constant(dtype, 0)) for cell in cells}
        with builder.if_then(resume != 0):
            for row, column in cells:
                memory.prefetch(dtype, result, actual[row] * result_down + column)
        for index in _prefetching(depth, stored, ahead, ahead_step, prefetched):
            along, below = load_i64(acrosses, index), index * panel_down
            for (row, column), total in sums.items():
                left, right = (
                    splat(dtype, starts[row], along),
                    load(dtype, panel, below + column, LANES),
                )
                total.set(left.multiply_add(right, total.get()))
        with builder.if_then(resume != 0):
            for (row, column), total in sums.items():
                earlier = load(dtype, result, actual[row] * result_down + column, width - column)
                total.set(earlier + total.get())
        for (row, column), total in sums.items():
            store(total.get(), result, actual[row] * result_down + column, width - column)


_wide_strip = intrinsic(partial(_strip, TILE_COLUMNS // LANES))
_narrow_strip = intrinsic(partial(_strip, 1))


@intrinsic
def _transpose_square(
    dtype: str, stored: str, y: Int, stride: Int, rows: Scalar, count: Int, panel: Int
) -> None:
    starts = [_clamped(row, rows) * stride for row in range(LANES)]
    square, half = [cast(load(stored, y, start, count), dtype) for start in starts], LANES // 2
    zips = [[start + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for start in (0, half)]
    for _ in range(LANES.bit_length() - 1):  # each perfect shuffle rotates the index by one bit
        square = [square[n].shuffle(picks, square[n + half]) for n in range(half) for picks in zips]
    for row, values in enumerate(square):
        store(values, panel, row * TILE_COLUMNS, LANES)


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
                    values = memory.gather(stored, y, row * down + column * across, across, rest)
                store(_cast(values, dtype), panel, row * TILE_COLUMNS + column, LANES)


@inlined
def _copy_piece(dtype: str, x: int, across: int, height: int, depth: int, copy: int) -> None:
    """Packs a transposed `x`. Each vector of rows gets a run just over a panel's depth."""
    for column in range(depth):
        for row in range(0, height, LANES):
            values = load(dtype, x, column * across + row, height - row)
            store(values, copy, row * (PANEL_DEPTH + 1) + column * LANES, LANES)


@inlined
def _list_positions(axes: int, start: int, count: int, table: int) -> None:
    """Fills `table` with the positions of `count` elements of some axes, from `start` on."""
    innermost, done = unpack(Axis, axes, 0), 0
    length, stride = innermost.size, innermost.stride
    while done < count:
        inner, position, packed = start + done, 0, axes
        if inner >= length:
            outer, inner = divmod(inner, length)
            while outer:
                packed += _AXIS_BYTES
                axis = unpack(Axis, packed, 0)
                outer, index = divmod(outer, axis.size)
                position += index * axis.stride
        run = min(length - inner, count - done)
        for n in range(0, run, LANES):
            store(memory.iota(position + (inner + n) * stride, stride), table, done + n, LANES)
        done += run


@inlined
def _share(size: int, tile: int, first: int, last: int, parts: int) -> tuple[int, int]:
    """The start and the length of some parts of an axis, which is cut between tiles."""
    tiles = (size + tile - 1) // tile
    start = tiles * first // parts * tile
    return start, min(tiles * last // parts * tile, size) - start


@inlined
def _item_positions(axes: int, item: int) -> tuple[int, int, int]:
    x, y, result = 0, 0, 0
    while item:
        axis = unpack(StackAxis, axes, 0)
        item, index = divmod(item, axis.size)
        x, y, result = x + index * axis.x, y + index * axis.y, result + index * axis.result
        axes += _STACK_AXIS_BYTES
    return x, y, result


@inlined
def matmul(dtype: str, stored: str, packed: int, arrays: int, first: int, last: int) -> int:
    """A unit of work is a part. `stored` is the dtype of the right operand."""
    args = unpack(MatmulArgs, packed, arrays)
    rows, columns, inner, copied = args.rows, args.columns, args.inner, args.copied_across
    down, across, below, parts = args.y_down, args.y_across, args.columns, args.parts
    first_item, items, first_row, first_column = 0, args.items, 0, 0
    if last - first < parts:
        # A thread that takes rows must pack all of `y`. That matters when the rows are few.
        by_rows = rows >= min(columns, PANEL_ROWS // 2 * parts) or columns <= TILE_COLUMNS
        size, tile = (rows, TILE_ROWS) if by_rows else (columns, TILE_COLUMNS)
        size, tile = (items, 1) if items >= parts else (size, tile)
        start, size = _share(size, tile, first, last, parts)
        if items >= parts:
            first_item, items = start, size
        elif by_rows:
            first_row, rows = start, size
        else:
            first_column, columns = start, size
    is_compact = inner * abs(down) <= PANEL_DEPTH * TILE_COLUMNS
    in_place = across == _are_same(dtype, stored) == 1 and (is_compact or rows <= 2 * TILE_ROWS)
    scratch, downs, acrosses = _new_panel(dtype), _new_table(), _new_table()
    ahead_step = across if down == 1 and inner * columns > _STAYS_IN_CACHE else 0
    for item in range(first_item, first_item + items):
        at_x, at_y, at_result = _item_positions(args.stack_axes, item)
        matrix = advance(dtype, args.x, at_x)
        y = advance(stored, args.y, at_y + first_column * across)
        result = advance(dtype, args.result, at_result + first_row * below + first_column)
        x = advance(dtype, args.copy, first * PANEL_ROWS * (PANEL_DEPTH + 1)) if copied else matrix
        for top in range(0, rows, PANEL_ROWS):
            height, row = min(rows - top, PANEL_ROWS), first_row + top
            _list_positions(args.row_axes, 0 if copied else row, height, downs)
            for done in range(0, inner, PANEL_DEPTH):
                depth, start = min(inner - done, PANEL_DEPTH), 0 if copied else done
                _list_positions(args.inner_axes, start, depth, acrosses)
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
                        _wide_strip(*given)
                    else:
                        _narrow_strip(*given)
    return 0
