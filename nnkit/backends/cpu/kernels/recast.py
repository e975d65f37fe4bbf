"""A multi-tensor cast of floating arrays, which marks each result that is not finite."""

from nnkit.backends.cpu.llvm import memory
from nnkit.backends.cpu.llvm.builder import Int, Scalar
from nnkit.backends.cpu.llvm.casts import cast
from nnkit.backends.cpu.llvm.intrinsics import inlined, intrinsic
from nnkit.backends.cpu.llvm.memory import data_of, load, load_i64, store, store_i64, unpack
from nnkit.backends.cpu.target import LANES
from nnkit.backends.cpu.tasks import RecastArgs

__all__ = ["recast"]

_EXPONENTS = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F800000, "float64": 0x7FF << 52}
_AHEAD = 1024  # elements


@intrinsic
def _cast_some(own: str, wanted: str, x: Int, result: Int, at: Int, count: Int) -> Scalar:
    """Gives a bit for each result that is infinite or NaN."""
    values, exponent = cast(load(own, x, at, count), wanted), _EXPONENTS[wanted]
    store(values, result, at, count)
    return ((values.view(f"uint{values.bits}") & exponent) == exponent).bitmask()


@intrinsic
def _cast_whole(own: str, wanted: str, x: Int, result: Int, at: Int) -> object:
    """Casts with no mask, since memory streams at a third of the speed under one."""
    memory.prefetch(own, x, at + _AHEAD)
    return _cast_some(own, wanted, x, result, at, LANES)


@inlined
def recast(own: str, wanted: str, packed: int, arrays: int, first: int, last: int) -> int:
    """The units of work are the elements of all the arrays, end to end."""
    args, start = unpack(RecastArgs, packed, arrays), 0
    for number in range(args.pairs):
        end, odd = load_i64(args.ends, number), 0
        at, stop = max(first, start) - start, min(last, end) - start
        x, result = data_of(arrays, number), data_of(arrays, args.pairs + number)
        while at + LANES <= stop:
            odd |= _cast_whole(own, wanted, x, result, at)
            at += LANES
        if at < stop:
            odd |= _cast_some(own, wanted, x, result, at, stop - at)
        if odd:
            store_i64(args.marks, number, 1)
        start = end
    return 0
