"""Implicit GEMM: a packed, register-tiled matrix product that reads its left operand in place.

This is the tiling and the threading, for any micro-kernel. At most a panel of the right operand is
packed. The left one is read through tables of positions, so it may be a convolution's windows.
"""

from collections.abc import Callable

from nnkit.backends.cpu.kernels.microkernels import TILE_COLUMNS, MicroKernel, Piece
from nnkit.backends.cpu.llvm import memory
from nnkit.backends.cpu.llvm.intrinsics import inlined, intrinsic
from nnkit.backends.cpu.llvm.memory import store, store_i64, unpack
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


def matmul(micro: MicroKernel, copies: bool = False) -> Callable[..., int]:
    """The kernel, whose unit of work is a part. If it `copies`, it packs pieces of `x` too."""
    panel_depth, tile_rows, per_word = micro.depth, micro.tile_rows, micro.per_word
    x_bytes, y_bytes, result_bytes = map(memory.size_of, (micro.left, micro.right, micro.dtype))
    y_bits = micro.right_bits
    multiply, pack_left = intrinsic(micro.multiply), intrinsic(micro.pack_left)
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
            size, tile = (items, 1) if items >= parts else (size, tile)
            start, size = _share(size, tile, first, last, parts)
            if items >= parts:
                first_item, items = start, size
            elif by_rows:
                first_row, rows = start, size
            else:
                first_column, columns = start, size
        panel, downs, acrosses, copy = new_panel(), new_table(), new_table(), (0, 0, 0)
        if copies:
            copy = args.scratch + first * args.copy_bytes, new_table(), new_table()
            for n in range(min(rows, PANEL_ROWS)):
                store_i64(
                    copy[1], n, (n // LANES * LANES * (PANEL_DEPTH + 1) + n % LANES) * per_word
                )
            for n in range(min(inner, panel_depth)):
                store_i64(copy[2], n, n * LANES)
        end = first_column + columns
        for item in range(first_item, first_item + items):
            at_x, at_y, at_result = _item_positions(args.stack_axes, item)
            x, y = (args.x + at_x * x_bytes, downs, acrosses), args.y + at_y * y_bytes
            result = partial = args.result + at_result * result_bytes
            if args.narrows:
                result = args.result + at_result * 2
                partial = args.scratch + parts * args.copy_bytes + at_result * result_bytes
            for row in range(first_row, first_row + rows, PANEL_ROWS):
                height = min(first_row + rows - row, PANEL_ROWS)
                _list_positions(args.row_axes, row, height, downs)
                for done in range(0, inner, panel_depth):
                    depth = min(inner - done, panel_depth)
                    _list_positions(args.inner_axes, done, depth, acrosses)
                    given = y, result, partial, row, height, done, depth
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
