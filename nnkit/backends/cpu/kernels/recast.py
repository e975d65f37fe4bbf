"""The kernel that casts a list of floating arrays, and marks each result that is not finite.

Its units are the elements of all the arrays, end to end. The block has the number of arrays, where
each ends, and a mark for each. The list of arrays has the sources, and then the results.
"""

from llvmlite import ir

from nnkit.backends.cpu.llvm.casts import cast
from nnkit.backends.cpu.llvm.intrinsics import lifted, native
from nnkit.backends.cpu.llvm.memory import (
    data_of,
    emit_load,
    emit_prefetch,
    emit_store,
    set_word,
    word,
)
from nnkit.backends.cpu.llvm.vectors import INDEX, Builder, Value
from nnkit.backends.cpu.target import LANES

__all__ = ["recast"]

_EXPONENTS = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F800000, "float64": 0x7FF << 52}
_AHEAD = 1024  # elements


def _emit_cast(
    builder: Builder, own: str, wanted: str, source: Value, result: Value, at: Value, count: Value
) -> Value:
    """Gives a bit for each result that is infinite or NaN."""
    values, exponent = cast(emit_load(builder, own, source, at, count), wanted), _EXPONENTS[wanted]
    emit_store(values, result, at, count)
    is_odd = (values.view(f"uint{values.bits}") & exponent) == exponent
    return builder.zext(builder.bitcast(is_odd.value, ir.IntType(LANES)), INDEX)


@lifted
def _cast_whole(
    builder: Builder, own: str, wanted: str, source: Value, result: Value, at: Value
) -> Value:
    """With a mask, memory streams at a third of the speed."""
    emit_prefetch(builder, own, source, builder.add(at, INDEX(_AHEAD)))
    return _emit_cast(builder, own, wanted, source, result, at, INDEX(LANES))


_cast_some = lifted(_emit_cast)


@native
def recast(own: str, wanted: str, block: int, arrays: int, first: int, last: int) -> int:
    count, start = word(block, 0), 0
    for number in range(count):
        end, odd = word(block, 1 + number), 0
        at, stop = max(first, start) - start, min(last, end) - start
        source, result = data_of(word(arrays, number)), data_of(word(arrays, count + number))
        while at + LANES <= stop:
            odd |= _cast_whole(own, wanted, source, result, at)
            at += LANES
        if at < stop:
            odd |= _cast_some(own, wanted, source, result, at, stop - at)
        if odd:
            set_word(block, 1 + count + number, 1)
        start = end
    return 0
