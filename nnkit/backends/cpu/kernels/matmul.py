"""Implicit GEMM: a packed, register-tiled matrix product that reads its left operand in place.

This is the tiling and the threading, for any micro-kernel. At most a panel of the right operand is
packed. The left one is read through tables of positions, so it may be a convolution's windows.
"""

from collections.abc import Callable

from nnkit.backends.cpu.kernels.microkernels import TILE_COLUMNS, MicroKernel, Piece
from nnkit.backends.cpu.llvm import memory
from nnkit.backends.cpu.llvm.intrinsics import inlined, intrinsic
from nnkit.backends.cpu.llvm.memory import load_i64, store, store_i64, unpack
from nnkit.backends.cpu.target import LANES, PANEL_DEPTH, PANEL_ROWS
from nnkit.backends.cpu.tasks import Axis, MatmulArgs, StackAxis

__all__ = ["matmul"]

_AXIS_BYTES, _STACK_AXIS_BYTES = 8 * len(Axis._fields), 8 * len(StackAxis._fields)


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
def _group(args: MatmulArgs, item: int, length: int) -> tuple[int, int]:
    """Where an item's group starts and ends. It is clamped, as an index is."""
    is_first = item % unpack(StackAxis, args.stack_axes, 0).size == 0
    start = 0 if is_first else min(max(load_i64(args.ends, item - 1), 0), length)
    return start, min(max(load_i64(args.ends, item), start), length)


def matmul(micro: MicroKernel, copies: bool = False, cut: str = "") -> Callable[..., int]:
    """The kernel, whose unit of work is a part. If it `copies`, it packs pieces of `x` too.

    In a grouped product, each item takes only its own stretch of the axis `cut`.
    """
    cuts_rows, cuts_inner, is_whole = cut == "rows", cut == "inner", not cut
    panel_depth, tile_rows, per_word = micro.depth, micro.tile_rows, micro.per_word
    x_bytes, y_bytes, result_bytes = map(memory.size_of, (micro.left, micro.right, micro.dtype))
    y_bits = micro.right_bits
    multiply, pack_left = intrinsic(micro.multiply), intrinsic(micro.pack_left)
    clear = intrinsic(lambda start, count: memory.zeros(micro.dtype, start, count))
    new_panel = intrinsic(lambda: memory.on_stack(micro.word, micro.panel_rows * TILE_COLUMNS))
    new_table = intrinsic(lambda: memory.on_stack("int64", max(PANEL_ROWS, panel_depth) + LANES))

    def kernel(packed: int, arrays: int, first: int, last: int) -> int:
        args = unpack(MatmulArgs, packed, arrays)
        rows, columns, inner, parts = args.rows, args.columns, args.inner, args.parts
        first_item, items, first_row, first_column = 0, args.items, 0, 0
        if last - first < parts:
            # A thread that takes rows must pack all of `y`. That matters when the rows are few.
            by_rows = rows >= min(columns, PANEL_ROWS // 2 * parts) or columns <= TILE_COLUMNS
            size, tile = (rows, tile_rows) if by_rows else (columns, TILE_COLUMNS)
            by_items = is_whole and items >= parts  # groups may be of any size
            size, tile = (items, 1) if by_items else (size, tile)
            start, size = _share(size, tile, first, last, parts)
            if by_items:
                first_item, items = start, size
            elif by_rows:
                first_row, rows = start, size
            else:
                first_column, columns = start, size
        panel, downs, acrosses, copy = new_panel(), new_table(), new_table(), (0, 0, 0)
        if copies:
            copy = args.copy + first * args.copy_bytes, new_table(), new_table()
            for n in range(min(rows, PANEL_ROWS)):
                store_i64(
                    copy[1], n, (n // LANES * LANES * (PANEL_DEPTH + 1) + n % LANES) * per_word
                )
            for n in range(min(inner, panel_depth)):
                store_i64(copy[2], n, n * LANES)
        end = first_column + columns
        for item in range(first_item, first_item + items):
            at_x, at_y, at_result = _item_positions(args.stack_axes, item)
            top, bottom = first_row, first_row + rows
            if cuts_rows:
                start, stop = _group(args, item, args.rows)
                top, bottom = max(top, start), min(bottom, stop)
            if cuts_inner:
                start, stop = _group(args, item, args.inner)
                at_x += start * unpack(Axis, args.inner_axes, 0).stride
                at_y, inner = at_y + start * args.y_down, stop - start
                for row in range(top, top if inner else bottom):
                    cell = at_result + row * args.columns + first_column
                    clear(args.result + cell * result_bytes, columns)
            x, y = (args.x + at_x * x_bytes, downs, acrosses), args.y + at_y * y_bytes
            result = args.result + at_result * result_bytes
            for row in range(top, bottom, PANEL_ROWS):
                height = min(bottom - row, PANEL_ROWS)
                _list_positions(args.row_axes, row, height, downs)
                for done in range(0, inner, panel_depth):
                    depth = min(inner - done, panel_depth)
                    _list_positions(args.inner_axes, done, depth, acrosses)
                    given = y, result, row, height, done, depth
                    if copies:
                        pack_left(Piece(*x + given + (0, 0, 0)), copy[0])
                    for column in range(first_column, end, TILE_COLUMNS):
                        below, beside = done, column + TILE_COLUMNS  # the next panel
                        if beside >= end:
                            below, beside = (done + depth) % inner, first_column
                        ahead = y + beside * args.y_across * y_bytes
                        ahead += below * args.y_down * y_bits // 8
                        place = column, min(end - column, TILE_COLUMNS), ahead
                        multiply(args, Piece(*(copy if copies else x) + given + place), panel)
        return 0

    return kernel
