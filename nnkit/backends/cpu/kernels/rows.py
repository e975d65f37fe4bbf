"""Kernels that move whole rows of contiguous arrays. `lowering.py` lays out their blocks:
each array of the primitive, the result, and then the sizes."""

from llvmlite import ir

from nnkit.backends.cpu.llvm.casts import cast
from nnkit.backends.cpu.llvm.intrinsics import inlined, intrinsic, numba_vector
from nnkit.backends.cpu.llvm.memory import (
    address,
    emit_splat,
    emit_store_one,
    load,
    load_i64,
    splat,
    store,
    store_i64,
    store_one,
)
from nnkit.backends.cpu.llvm.ufuncs import BY_NAME
from nnkit.backends.cpu.llvm.vectors import (
    INDEX,
    LANE_INDEX,
    Builder,
    Value,
    Vector,
    first_lanes,
    where,
)
from nnkit.backends.cpu.target import LANES

__all__ = ["cumsum", "put", "scatter_add", "smallest", "take"]

_LARGEST = 2**63 - 1
_INT64 = numba_vector("int64")

_add = BY_NAME["add"]
_as_sum = intrinsic(lambda total, dtype: cast(total, dtype) if total.is_floating else total)
_plus = intrinsic(lambda total, x: _add(total, cast(x, total.dtype)))


@intrinsic
def _wide_zeros(builder: Builder, dtype: str) -> Vector:
    return Vector.constant(builder, "float64" if "float" in dtype else "int64", 0)


@intrinsic
def _count_within(x: Vector, low: Value, high: Value, count: Value) -> Value:
    """How many of the first `count` lanes are at least `low`, and below `high`."""
    builder = x.builder
    start, stop = (Vector.repeat(builder, "int64", bound) for bound in (low, high))
    flags = (x >= start) & (x < stop) & first_lanes(builder, count)
    return builder.zext(builder.ctpop(builder.bitcast(flags.value, ir.IntType(LANES))), INDEX)


@intrinsic
def _wrapped(indices: Vector, size: Value) -> Vector:
    return where(indices < 0, indices + Vector.repeat(indices.builder, "int64", size), indices)


@intrinsic
def _add_each(values: Vector, indices: Vector, result: Value, offset: Value) -> None:
    """The indices come from a register: one loaded between stores can be made to wait for them."""
    builder = values.builder
    for lane in range(LANES):
        position = builder.add(builder.extract_element(indices.value, LANE_INDEX(lane)), offset)
        earlier = emit_splat(builder, values.dtype, result, position)
        total = _add(earlier, values.shuffle([lane] * LANES))
        emit_store_one(total, result, position)


@inlined
def _index(indices: int, position: int, size: int) -> int:
    """A check has passed these, but another thread could have changed the caller's array since."""
    index: int = load_i64(indices, position)
    return min(max(index + size if index < 0 else index, 0), size - 1)


@inlined
def _copy_row(dtype: str, origin: int, start: int, target: int, row: int, width: int) -> None:
    if width == 1:
        store_one(splat(dtype, origin, start), target, row)
        return
    for column in range(0, width, LANES):
        values = load(dtype, origin, start * width + column, width - column)
        store(values, target, row * width + column, width - column)


@inlined
def _add_row(dtype: str, origin: int, start: int, target: int, row: int, width: int) -> None:
    if width == 1:
        store_one(_plus(splat(dtype, target, row), splat(dtype, origin, start)), target, row)
        return
    for column in range(0, width, LANES):
        total = load(dtype, target, row * width + column, width - column)
        total = _plus(total, load(dtype, origin, start * width + column, width - column))
        store(total, target, row * width + column, width - column)


@inlined
def _three_arrays(args: int, arrays: int) -> tuple[int, int, int]:
    return address(arrays, args, 0), address(arrays, args, 2), address(arrays, args, 4)


@inlined
def take(dtype: str, args: int, arrays: int, first: int, last: int) -> int:
    """A unit of work is a row of the result."""
    table, indices, result = _three_arrays(args, arrays)
    size, count, width = load_i64(args, 6), load_i64(args, 7), load_i64(args, 8)
    for outer in range(first // count, (last - 1) // count + 1):
        for position in range(max(first - outer * count, 0), min(last - outer * count, count)):
            start = outer * size + _index(indices, outer * load_i64(args, 9) + position, size)
            _copy_row(dtype, table, start, result, outer * count + position, width)
    return 0


@inlined
def _scatter(dtype: str, adding: bool, args: int, arrays: int, first: int, last: int) -> int:
    """A unit of work is a row of the result, so no two threads write the same one."""
    rows, indices, result = _three_arrays(args, arrays)
    size, count, width = load_i64(args, 6), load_i64(args, 7), load_i64(args, 8)
    for outer in range(first // size, (last - 1) // size + 1):
        line = outer * load_i64(args, 9)
        low, high = max(first - outer * size, 0), min(last - outer * size, size)
        for start in range(0, count, LANES):
            vector = _wrapped(load(_INT64, indices, line + start, count - start), size)
            mine = _count_within(vector, low, high, count - start)
            if adding and width == 1 and mine == LANES:
                _add_each(
                    load(dtype, rows, outer * count + start, LANES), vector, result, outer * size
                )
            elif mine:
                for position in range(start, min(start + LANES, count)):
                    index, origin = _index(indices, line + position, size), outer * count + position
                    if low <= index < high and adding:
                        _add_row(dtype, rows, origin, result, outer * size + index, width)
                    elif low <= index < high:
                        _copy_row(dtype, rows, origin, result, outer * size + index, width)
    return 0


@inlined
def scatter_add(dtype: str, args: int, arrays: int, first: int, last: int) -> int:
    return int(_scatter(dtype, True, args, arrays, first, last))


@inlined
def put(dtype: str, args: int, arrays: int, first: int, last: int) -> int:
    return int(_scatter(dtype, False, args, arrays, first, last))


@inlined
def cumsum(dtype: str, args: int, arrays: int, first: int, last: int) -> int:
    """A unit of work is one vector's width of columns, under one index of the first axis.

    `dtype` is the operand's. Integers are added, and stored, in 64 bits.
    """
    values, result = address(arrays, args, 0), address(arrays, args, 2)
    length, width = load_i64(args, 4), load_i64(args, 5)
    strips = (width + LANES - 1) // LANES
    for unit in range(first, last):
        column = unit % strips * LANES
        start = unit // strips * length * width + column
        total = _wide_zeros(dtype)
        for row in range(length):
            if width == 1:
                total = _plus(total, splat(dtype, values, start + row))
                store_one(_as_sum(total, dtype), result, start + row)
            else:
                total = _plus(total, load(dtype, values, start + row * width, width - column))
                store(_as_sum(total, dtype), result, start + row * width, width - column)
    return 0


@inlined
def smallest(dtype: str, args: int, arrays: int, first: int, last: int) -> int:
    """For a few of many: most vectors hold nothing below the largest that is kept so far."""
    values, result = address(arrays, args, 0), address(arrays, args, 2)
    length, count = load_i64(args, 4), load_i64(args, 5)
    for row in range(first, last):
        low, high, end = row * count, (row + 1) * count - 1, (row + 1) * length
        for place in range(low, high + 1):
            store_i64(result, place, _LARGEST)
        for start in range(row * length, end, LANES):
            vector = load(dtype, values, start, end - start)
            if _count_within(vector, -_LARGEST - 1, load_i64(result, high), end - start):
                for position in range(start, min(start + LANES, end)):
                    value, place = load_i64(values, position), high
                    if value < load_i64(result, high):
                        while place > low and load_i64(result, place - 1) > value:
                            store_i64(result, place, load_i64(result, place - 1))
                            place -= 1
                        store_i64(result, place, value)
    return 0
