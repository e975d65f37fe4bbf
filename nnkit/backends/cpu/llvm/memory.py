"""Loads and stores. An address counts bytes, a position counts elements, and lanes from `count`
on touch no memory."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from nnkit.backends.cpu.llvm.casts import cast
from nnkit.backends.cpu.llvm.intrinsics import inlined, intrinsic
from nnkit.backends.cpu.llvm.vectors import (
    INDEX,
    LANE_INDEX,
    Builder,
    Value,
    Vector,
    bits_of,
    call_llvm,
    element_type,
    first_lanes,
    type_suffix,
    vector_type,
)
from nnkit.backends.cpu.target import BAND, LANES, has_feature

__all__ = ["address", "is_false", "is_shared", "zeros"]

_LOOK_AHEAD = 4096  # bytes
POINTER = ir.PointerType()
ARRAY_DATA = object.__basicsize__  # NumPy's ABI puts the data pointer right after the header


def _stored_as(dtype: str) -> str:
    return "uint8" if dtype == "bool" else dtype


def size_of(dtype: str) -> int:
    return bits_of(_stored_as(dtype)) // 8


def pointer_to(builder: Builder, dtype: str, address: Value, position: Value) -> Value:
    start = builder.inttoptr(address, POINTER)
    return builder.gep(start, [position], source_etype=element_type(_stored_as(dtype)))


def emit_advance(builder: Builder, dtype: str, address: Value, elements: Value) -> Value:
    return builder.add(address, builder.mul(elements, INDEX(size_of(dtype))))


def emit_load_i64(builder: Builder, address: Value, position: Value) -> Value:
    return builder.load(pointer_to(builder, "int64", address, position), typ=INDEX)


def emit_data_of(builder: Builder, array: Value) -> Value:
    return emit_load_i64(builder, builder.add(array, INDEX(ARRAY_DATA)), INDEX(0))


def emit_address(builder: Builder, arrays: Value, args: Value, position: Value) -> Value:
    """Resolves two words of an argument block: an index into a list of arrays, and an offset.

    Reading the list here spares Python from fetching an address per array on every call.
    """
    data = emit_data_of(
        builder, emit_load_i64(builder, arrays, emit_load_i64(builder, args, position))
    )
    return builder.add(data, emit_load_i64(builder, args, builder.add(position, INDEX(1))))


def emit_splat(builder: Builder, dtype: str, address: Value, position: Value) -> Vector:
    stored = _stored_as(dtype)
    pointer = pointer_to(builder, dtype, address, position)
    scalar = builder.load(pointer, typ=element_type(stored), align=1)
    return cast(Vector.repeat(builder, stored, scalar), dtype)


def emit_count_from(builder: Builder, position: Value, stride: Value) -> Vector:
    """The values of `arange`, which are their own positions."""
    steps = Vector.constant(builder, "int64", range(LANES)) * Vector.repeat(
        builder, "int64", stride
    )
    values: Vector = steps + Vector.repeat(builder, "int64", position)
    return values


def _masked_load(builder: Builder, kind: str, dtype: str, origin: Value, count: Value) -> Value:
    vector = vector_type(_stored_as(dtype))
    name = f"llvm.masked.{kind}.{type_suffix(vector)}.{'p0' if kind == 'load' else f'v{LANES}p0'}"
    mask = first_lanes(builder, count).value
    return call_llvm(builder, name, vector, origin, LANE_INDEX(1), mask, ir.Constant(vector, None))


def _masked_store(builder: Builder, kind: str, value: Value, target: Value, count: Value) -> None:
    name = (
        f"llvm.masked.{kind}.{type_suffix(value.type)}.{'p0' if kind == 'store' else f'v{LANES}p0'}"
    )
    mask = first_lanes(builder, count).value
    call_llvm(builder, name, ir.VoidType(), value, target, LANE_INDEX(1), mask)


def _whole_or_masked(
    builder: Builder, count: Value, whole: Callable[[], Any], masked: Callable[[], Any]
) -> Value:
    """Masks are free with AVX-512. Elsewhere a branch keeps them to the end of a row."""
    if isinstance(count, ir.Constant) and count.constant == LANES:
        return whole()
    if has_feature("avx512bw"):
        return masked()
    outcomes = []
    with builder.if_else(builder.icmp_signed(">=", count, INDEX(LANES)), likely=True) as branches:
        for branch, emit in zip(branches, (whole, masked), strict=True):
            with branch:
                outcomes.append((emit(), builder.block))
    if outcomes[-1][0] is None:
        return None
    merged = builder.phi(outcomes[-1][0].type)
    for value, block in outcomes:
        merged.add_incoming(value, block)
    return merged


def emit_load(
    builder: Builder, dtype: str, address: Value, position: Value, count: Value
) -> Vector:
    stored, pointer = _stored_as(dtype), pointer_to(builder, dtype, address, position)
    value = _whole_or_masked(
        builder,
        count,
        lambda: builder.load(pointer, typ=vector_type(stored), align=1),
        lambda: _masked_load(builder, "load", dtype, pointer, count),
    )
    return cast(Vector(builder, stored, value), dtype)


def emit_store(x: Vector, address: Value, position: Value, count: Value) -> None:
    builder, value = x.builder, cast(x, _stored_as(x.dtype)).value
    pointer = pointer_to(builder, x.dtype, address, position)
    _whole_or_masked(
        builder,
        count,
        lambda: builder.store(value, pointer, align=1),
        lambda: _masked_store(builder, "store", value, pointer, count),
    )


def emit_store_one(x: Vector, address: Value, position: Value) -> None:
    first = x.builder.extract_element(cast(x, _stored_as(x.dtype)).value, LANE_INDEX(0))
    x.builder.store(first, pointer_to(x.builder, x.dtype, address, position), align=1)


def _pointers(
    builder: Builder, dtype: str, address: Value, position: Value, stride: Value
) -> Value:
    offsets = emit_count_from(builder, position, stride) * size_of(dtype)
    addresses = offsets + Vector.repeat(builder, "int64", address)
    return builder.inttoptr(addresses.value, ir.VectorType(POINTER, LANES))


def emit_gather(
    builder: Builder, dtype: str, address: Value, position: Value, stride: Value, count: Value
) -> Vector:
    pointers = _pointers(builder, dtype, address, position, stride)
    value = _masked_load(builder, "gather", dtype, pointers, count)
    return cast(Vector(builder, _stored_as(dtype), value), dtype)


def emit_scatter(x: Vector, address: Value, position: Value, stride: Value, count: Value) -> None:
    pointers = _pointers(x.builder, x.dtype, address, position, stride)
    _masked_store(x.builder, "scatter", cast(x, _stored_as(x.dtype)).value, pointers, count)


def emit_prefetch(builder: Builder, dtype: str, address: Value, position: Value) -> None:
    to_read_data_and_keep = map(LANE_INDEX, (0, 2, 1))
    pointer = pointer_to(builder, dtype, address, position)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, *to_read_data_and_keep)


def emit_stream(
    builder: Builder, dtype: str, address: Value, position: Value, count: Value
) -> Vector:
    """A load that also asks for what lies a page on, where the processor would not look."""
    emit_prefetch(builder, dtype, builder.add(address, INDEX(_LOOK_AHEAD)), position)
    return emit_load(builder, dtype, address, position, count)


def emit_is_false(builder: Builder, address: Value) -> Value:
    byte = builder.load(builder.inttoptr(address, POINTER), typ=ir.IntType(8))
    return builder.zext(builder.icmp_unsigned("==", byte, byte.type(0)), INDEX)


def emit_zeros(builder: Builder, address: Value, count: Value) -> None:
    start, byte, volatile = builder.inttoptr(address, POINTER), ir.IntType(8)(0), ir.IntType(1)(0)
    call_llvm(builder, "llvm.memset.p0.i64", ir.VoidType(), start, byte, count, volatile)


def emit_new_band(builder: Builder) -> Value:
    return builder.ptrtoint(
        cgutils.alloca_once(builder, vector_type("int64"), BAND // LANES), INDEX
    )


@intrinsic
def store_i64(builder: Builder, address: Value, position: Value, value: Value) -> None:
    builder.store(value, pointer_to(builder, "int64", address, position))


def emit_load_like(model: Vector, address: Value, position: Value) -> Vector:
    return emit_load(model.builder, model.dtype, address, position, INDEX(LANES))


load_i64 = intrinsic(emit_load_i64)
advance = intrinsic(emit_advance)
new_band = intrinsic(emit_new_band)
data_of = intrinsic(emit_data_of)
address = intrinsic(emit_address)
is_false = intrinsic(emit_is_false)
load = intrinsic(emit_load)
splat = intrinsic(emit_splat)
gather = intrinsic(emit_gather)
count_from = intrinsic(emit_count_from)
store = intrinsic(emit_store)
store_one = intrinsic(emit_store_one)
zeros = intrinsic(emit_zeros)


@inlined
def is_shared(args: int, arrays: int, first: int, last: int) -> int:
    """Whether any of the arrays whose indices fill the block has more than two references."""
    for position in range(first, last):
        array = load_i64(arrays, load_i64(args, position))
        if load_i64(array, 0) & 0xFFFFFFFF > 2:
            return 1
    return 0
