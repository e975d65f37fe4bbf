"""Kernels for `take` and `scatter_add`. `routines.py` lays out their argument blocks."""

from nnkit.backends.cpu.library.lifting import lifted, native
from nnkit.backends.cpu.library.memory import address, load, store, word
from nnkit.backends.cpu.target import LANES

__all__ = ["scatter_add", "take"]

_plus = lifted(lambda x, y: x + y)


@native
def _index(indices: int, position: int, size: int) -> int:
    """A check has passed these, but another thread could have changed the caller's array since."""
    index: int = word(indices, position)
    return min(max(index, 0), size - 1)


@native
def take(dtype: str, block: int, arrays: int, first: int, last: int) -> int:
    """Each unit of work is one row of the result."""
    table, indices = address(arrays, block, 0), address(arrays, block, 2)
    result = address(arrays, block, 4)
    size, count, width = word(block, 6), word(block, 7), word(block, 8)
    outer, position = first // count, first % count
    for row in range(first, last):
        start = (outer * size + _index(indices, position, size)) * width
        for column in range(0, width, LANES):
            values = load(dtype, table, start + column, width - column)
            store(values, result, row * width + column, width - column)
        position += 1
        if position == count:
            outer, position = outer + 1, 0
    return 0


@native
def scatter_add(dtype: str, block: int, arrays: int, first: int, last: int) -> int:
    """Each unit of work is one row of the zeroed result, so no two threads add to the same one."""
    rows, indices = address(arrays, block, 0), address(arrays, block, 2)
    result = address(arrays, block, 4)
    size, count, width = word(block, 6), word(block, 7), word(block, 8)
    for outer in range(first // size, (last - 1) // size + 1):
        for position in range(count):
            row = outer * size + _index(indices, position, size)
            if first <= row < last:
                start = (outer * count + position) * width
                for column in range(0, width, LANES):
                    total = load(dtype, result, row * width + column, width - column)
                    total = _plus(total, load(dtype, rows, start + column, width - column))
                    store(total, result, row * width + column, width - column)
    return 0
