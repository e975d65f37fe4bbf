"""A triangular solve (TRSM), the Cholesky factorization and its gradient.

Each is forward substitution, in place on a strip of the result that is one vector wide.
"""

from typing import Any, NamedTuple

from nnkit.backends.cpu.llvm.builder import Int, Scalar, Variable, least, loop
from nnkit.backends.cpu.llvm.intrinsics import inlined, intrinsic
from nnkit.backends.cpu.llvm.memory import advance, gather, load, splat, store, store_one, unpack
from nnkit.backends.cpu.llvm.vectors import Vector
from nnkit.backends.cpu.target import LANES
from nnkit.backends.cpu.tasks import TriangularArgs

__all__ = ["cholesky", "cholesky_vjp", "solve_triangular"]

_ROWS = 8  # that stay in registers


class _Strip(NamedTuple):
    """The addresses and strides of a lower triangle, and of `count` columns of unknowns."""

    a: int
    a_down: int
    a_across: int
    x: int
    down: int
    count: int  # type: ignore[assignment]


_divided = intrinsic(lambda x, y: x / y)
_halved = intrinsic(lambda x: x * 0.5)
_root = intrinsic(lambda x: x.call("sqrt"))
_zeros = intrinsic(lambda dtype: Vector.constant(dtype, 0))


@intrinsic
def _coefficient(dtype: str, strip: Any, row: Int, column: Int) -> Any:
    return splat(dtype, strip.a, strip.a_down * row + strip.a_across * column)


@intrinsic
def _get(dtype: str, strip: Any, row: Int) -> Any:
    return load(dtype, strip.x, strip.down * row, strip.count)


@intrinsic
def _set(strip: Any, row: Int, value: Vector) -> None:
    store(value, strip.x, strip.down * row, strip.count)


def _less_known(strip: Any, values: list[Any], rows: list[Any], first: Int, last: Int) -> list[Any]:
    """The values of some rows, less their terms in the unknowns from `first` to `last`."""
    dtype, rests = values[0].dtype, [*map(Variable, values)]
    for other in loop(first, last):
        known = -_get(dtype, strip, other)
        for row, rest in zip(rows, rests, strict=True):
            rest.set(known.multiply_add(_coefficient(dtype, strip, row, other), rest.get()))
    return [rest.get() for rest in rests]


@intrinsic
def _eliminate(dtype: str, strip: Any, top: Scalar, end: Scalar, known: Int) -> None:
    """Takes the first unknowns out of a block of rows. Those from `end` on repeat the last."""
    rows = [least(top + n, end - 1) for n in range(_ROWS)]
    values = _less_known(strip, [_get(dtype, strip, row) for row in rows], rows, 0, known)
    for row, value in zip(rows, values, strict=True):
        _set(strip, row, value)


@intrinsic
def _rest(strip: Any, value: Vector, row: Int, first: Int) -> Any:
    return _less_known(strip, [value], [row], first, row)[0]


@inlined
def _substitute(dtype: str, strip: _Strip, first: int, end: int) -> None:
    for top in range(first, end, _ROWS):
        _eliminate(dtype, strip, top, end, top)
        for row in range(top, min(top + _ROWS, end)):
            rest = _rest(strip, _get(dtype, strip, row), row, top)
            _set(strip, row, _divided(rest, _coefficient(dtype, strip, row, row)))


@inlined
def solve_triangular(
    dtype: str, upper: bool, transposed: bool, packed: int, arrays: int, first: int, last: int
) -> int:
    """A unit of work is a strip of one matrix. From its end, an upper triangle is a lower one."""
    args = unpack(TriangularArgs, packed, arrays)
    size, width = args.size, args.width
    sign, corner = (-1, size - 1) if upper != transposed else (1, 0)
    down, across = (sign, sign * size) if transposed else (sign * size, sign)
    strips = (width + LANES - 1) // LANES
    for unit in range(first, last):
        top, column = unit // strips * size + corner, unit % strips * LANES
        a, start = advance(dtype, args.a, top * size + corner), top * width + column
        x = advance(dtype, args.result, start)
        strip = _Strip(a, down, across, x, sign * width, width - column)
        for row in range(size):
            _set(strip, row, load(dtype, args.b, start + row * strip.down, strip.count))
        _substitute(dtype, strip, 0, size)
    return 0


@inlined
def cholesky(dtype: str, packed: int, arrays: int, first: int, last: int) -> int:
    """A unit of work is a matrix. It solves `L @ L.T = a` for `L.T`, and then transposes that."""
    args = unpack(TriangularArgs, packed, arrays)
    size = args.size
    for item in range(first, last):
        a = advance(dtype, args.a, item * size * size)
        x = advance(dtype, args.result, item * size * size)
        for column in range(0, size, LANES):
            end = min(column + LANES, size)
            strip = _Strip(x, 1, size, advance(dtype, x, column), size, end - column)
            for row in range(end):
                _set(strip, row, gather(dtype, a, column * size + row, size, strip.count))
            _substitute(dtype, strip, 0, column)
            for top in range(column, end, _ROWS):
                _eliminate(dtype, strip, top, end, column)
            for row in range(column, end):
                rest = _rest(strip, _get(dtype, strip, row), row, column)
                _set(strip, row, rest)
                _set(strip, row, _divided(rest, _root(_coefficient(dtype, strip, row, row))))
        for row in range(size - 1, -1, -1):
            for column in range(0, row, LANES):
                values = gather(dtype, x, column * size + row, size, row - column)
                store(values, x, row * size + column, row - column)
            for column in range(row + 1, size, LANES):
                store(_zeros(dtype), x, row * size + column, size - column)
    return 0


@inlined
def cholesky_vjp(dtype: str, packed: int, arrays: int, first: int, last: int) -> int:
    """A unit of work is a matrix. It solves for the upper triangle from its end, and mirrors that.

    That takes a sixth of the work of a product and two whole solves.
    """
    args = unpack(TriangularArgs, packed, arrays)
    size = args.size
    for item in range(first, last):
        g = advance(dtype, args.b, item * size * size)
        x = advance(dtype, args.result, item * size * size)
        a = advance(dtype, args.a, (item + 1) * size * size - 1)
        for column in range((size - 1) // LANES * LANES, -1, -LANES):
            end = min(column + LANES, size)
            bottom = advance(dtype, x, (size - 1) * size + column)
            strip = _Strip(a, -1, -size, bottom, -size, end - column)
            for row in range(size):
                values = gather(
                    dtype, g if row < end else x, column * size + row, size, strip.count
                )
                _set(strip, size - 1 - row, _halved(values) if row < end else values)
            for top in range(size - end, size - column, _ROWS):
                _eliminate(dtype, strip, top, size - column, size - end)
            for row in range(end - 1, column - 1, -1):
                turn = size - 1 - row
                start, pivot = _get(dtype, strip, turn), _coefficient(dtype, strip, turn, turn)
                for _ in range(2):  # the diagonal needs the mirror image of its own row
                    _set(strip, turn, _divided(_rest(strip, start, turn, size - end), pivot))
                    for other in range(row + 1, end):
                        store_one(splat(dtype, x, row * size + other), x, other * size + row)
            _substitute(dtype, strip, size - column, size)
    return 0
