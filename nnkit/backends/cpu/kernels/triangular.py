"""A triangular solve (TRSM) by forward substitution, with a block of rows in registers."""

from typing import Any

from nnkit.backends.cpu.llvm.builder import Int, Scalar, Variable, least, loop
from nnkit.backends.cpu.llvm.intrinsics import inlined, intrinsic
from nnkit.backends.cpu.llvm.memory import advance, load, splat, store, unpack
from nnkit.backends.cpu.target import LANES
from nnkit.backends.cpu.tasks import TriangularArgs

__all__ = ["solve_triangular"]

_ROWS = 8


@intrinsic
def _substitute(dtype: str, args: Any, item: Scalar, column: Int, top: Scalar) -> None:
    """Solves for the rows from `top` on. Those past the end stand in for the last."""
    a, count = advance(dtype, args.a, item * args.size * args.size), args.width - column
    start = item * args.size * args.width + column
    b, x = advance(dtype, args.b, start), advance(dtype, args.result, start)
    rows = [least(top + n, args.size - 1) for n in range(_ROWS)]

    def coefficient(row: Scalar, other: Scalar) -> Any:
        return splat(dtype, a, row * args.a_down + other * args.a_across)

    rests = [Variable(load(dtype, b, row * args.down, count)) for row in rows]
    for earlier in loop(0, top):
        known = -load(dtype, x, earlier * args.down, count)
        for row, rest in zip(rows, rests, strict=True):
            rest.set(known.multiply_add(coefficient(row, earlier), rest.get()))
    solved: list[Any] = []
    for row, rest in zip(rows, rests, strict=True):
        value = rest.get()
        for other, known in zip(rows, solved, strict=False):
            value = (-known).multiply_add(coefficient(row, other), value)
        solved.append(value / coefficient(row, row))
    for row, value in zip(rows[::-1], solved[::-1], strict=True):  # so the true last row stays
        store(value, x, row * args.down, count)


@inlined
def solve_triangular(dtype: str, packed: int, arrays: int, first: int, last: int) -> int:
    """A unit of work is one vector's width of columns, for one matrix."""
    args = unpack(TriangularArgs, packed, arrays)
    strips = (args.width + LANES - 1) // LANES
    for unit in range(first, last):
        for top in range(0, args.size, _ROWS):
            _substitute(dtype, args, unit // strips, unit % strips * LANES, top)
    return 0
