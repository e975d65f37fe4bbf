"""The kernel that casts a list of floating arrays, and marks each result that is not finite.

Its units are the elements of all the arrays, end to end. The block has the number of arrays, where
each ends, and a mark for each. The list of arrays has the sources, and then the results.
"""

from llvmlite import ir

from nnkit.backends.cpu.llvm.casts import cast
from nnkit.backends.cpu.llvm.intrinsics import inlined, intrinsic
from nnkit.backends.cpu.llvm.memory import (
    data_of,
    emit_load,
    emit_prefetch,
    emit_store,
    load_i64,
    store_i64,
)
from nnkit.backends.cpu.llvm.vectors import INDEX, Builder, Value
from nnkit.backends.cpu.target import LANES

__all__ = ["recast"]

_EXPONENTS = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F800000, "float64": 0x7FF << 52}
_AHEAD = 1024  # elements


def _emit_cast(
    builder: Builder, own: str, wanted: str, origin: Value, result: Value, at: Value, count: Value
) -> Value:
    """Gives a bit for each result that is infinite or NaN."""
    values, exponent = cast(emit_load(builder, own, origin, at, count), wanted), _EXPONENTS[wanted]
    emit_store(values, result, at, count)
    is_odd = (values.view(f"uint{values.bits}") & exponent) == exponent
    return builder.zext(builder.bitcast(is_odd.value, ir.IntType(LANES)), INDEX)


@intrinsic
def _cast_whole(
    builder: Builder, own: str, wanted: str, origin: Value, result: Value, at: Value
) -> Value:
    """With a mask, memory streams at a third of the speed."""
    emit_prefetch(builder, own, origin, builder.add(at, INDEX(_AHEAD)))
    return _emit_cast(builder, own, wanted, origin, result, at, INDEX(LANES))


_cast_some = intrinsic(_emit_cast)


@inlined
def recast(own: str, wanted: str, args: int, arrays: int, first: int, last: int) -> int:
    count, start = load_i64(args, 0), 0
    for number in range(count):
        end, odd = load_i64(args, 1 + number), 0
        at, stop = max(first, start) - start, min(last, end) - start
        origin, result = (
            data_of(load_i64(arrays, number)),
            data_of(load_i64(arrays, count + number)),
        )
        while at + LANES <= stop:
            odd |= _cast_whole(own, wanted, origin, result, at)
            at += LANES
        if at < stop:
            odd |= _cast_some(own, wanted, origin, result, at, stop - at)
        if odd:
            store_i64(args, 1 + count + number, 1)
        start = end
    return 0
