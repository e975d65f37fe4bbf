"""The innermost work of a matrix product: a strip of tiles, whose sums stay in registers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from numba.core import cgutils

from nnkit.backends.cpu.library.lanes import INDEX, Builder, Lanes, Value, least, rolled_loop
from nnkit.backends.cpu.library.lifting import lifted
from nnkit.backends.cpu.library.memory import (
    emit_advance,
    emit_load,
    emit_prefetch,
    emit_splat,
    emit_store,
    emit_word,
    size_of,
)
from nnkit.backends.cpu.target import LANES, PANEL_DEPTH, tile_shape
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
        Lanes.constant(builder, dtype, 0),
        _NextPanel(builder, stored, ahead, ahead_step),
    )
    sums = {cell: cgutils.alloca_once(builder, zero.value.type) for cell in cells}
    resumes = builder.icmp_signed("!=", resume, INDEX(0))

    def total(cell: tuple[int, int]) -> Lanes:
        return zero.holding(builder.load(sums[cell]))

    with rolled_loop(builder, INDEX(0), rows, INDEX(TILE_ROWS)) as top:
        actual = [clamped(builder, builder.add(top, INDEX(n)), rows) for n in range(TILE_ROWS)]
        starts = [emit_advance(builder, dtype, x, emit_word(builder, downs, n)) for n in actual]

        def in_result(row: int, column: int) -> tuple[Value, Value, Value]:
            position = builder.add(builder.mul(actual[row], result_down), INDEX(column))
            return result, position, builder.sub(width, INDEX(column))

        for cell in cells:
            builder.store(zero.value, sums[cell])
        with builder.if_then(resumes):
            for cell in cells:
                emit_prefetch(builder, dtype, *in_result(*cell)[:2])
        with upcoming.during(depth) as index:
            along, below = emit_word(builder, acrosses, index), builder.mul(index, panel_down)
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


wide_strip = lifted(partial(_emit_strip, TILE_COLUMNS // LANES))
narrow_strip = lifted(partial(_emit_strip, 1))
