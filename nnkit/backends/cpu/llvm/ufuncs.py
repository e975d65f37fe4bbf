"""NumPy's ufuncs and reductions on SIMD vectors, under the names of their primitives."""

import math
from collections.abc import Callable
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any

from nnkit.backends.cpu.llvm import transcendental
from nnkit.backends.cpu.llvm.builder import Int, builder, least
from nnkit.backends.cpu.llvm.casts import HALVES, cast
from nnkit.backends.cpu.llvm.memory import load
from nnkit.backends.cpu.llvm.transcendental import from_c_library
from nnkit.backends.cpu.llvm.vectors import Vector, bits_of, first_lanes, unless_any, where
from nnkit.backends.cpu.target import LANES
from nnkit.graph.primitives.elementwise import (
    FORMULAS,
    digamma_by_reflection,
    digamma_from_zero,
    floor_divide,
    floor_divmod,
    remainder,
)


def _divide(x: Vector, y: Vector) -> Vector:
    """Integers truncate. SIMD units divide only floats, which is exact below 2**52."""
    if x.is_floating:
        return x / y
    wide, exact = cast(x, "float64"), builder.sdiv if x.is_signed else builder.udiv
    quick = cast(wide / cast(y, "float64"), x.dtype)
    return unless_any(abs(wide) >= 2.0**52, quick, lambda: x.holding(exact(x.value, y.value)))


def _fmod(x: Vector, y: Vector) -> Vector:
    if x.bits == 64:
        return from_c_library("fmod", x, y)
    wide_x, wide_y = cast(x, "float64"), cast(y, "float64")
    whole = (wide_x / wide_y).call("trunc")
    quick = cast(wide_x - whole * wide_y, x.dtype)
    is_exact = (abs(whole) < 2.0**27) & (quick == quick)  # float64 then holds the whole product
    return unless_any(~is_exact, quick, lambda: from_c_library("fmod", x, y))


def _digamma(x: Vector) -> Vector:
    wide = cast(x, "float64")
    quick = digamma_from_zero(_XP, wide)
    return cast(unless_any(x < 0, quick, lambda: digamma_by_reflection(_XP, wide)), x.dtype)


def _add(x: Vector, y: Vector) -> Vector:
    return x | y if x.dtype == "bool" else x + y


def _maximum(x: Vector, y: Vector | float) -> Vector:
    y = x.like(y)
    return x | y if x.dtype == "bool" else where(y != y, y, where(y > x, y, x))


def _minimum(x: Vector, y: Vector | float) -> Vector:
    y = x.like(y)
    return x & y if x.dtype == "bool" else where(y != y, y, where(y < x, y, x))


def _sign(x: Vector) -> Vector:
    return x if x.dtype == "bool" else where(x > 0, 1, where(x < 0, -1, where(x == 0, 0, x)))


_NUMPY: dict[str, Callable[..., Vector]] = {
    "add": _add,
    "subtract": lambda x, y: x - y,
    "multiply": lambda x, y: x * y,
    "divide": _divide,
    "fmod": _fmod,
    "copysign": lambda x, y: x.call("copysign", y),
    "floor_divide": lambda x, y: floor_divmod(_XP, x, y, x.is_floating)[floor_divide],
    "remainder": lambda x, y: floor_divmod(_XP, x, y, x.is_floating)[remainder],
    "maximum": _maximum,
    "minimum": _minimum,
    "negative": lambda x: -x,
    "absolute": lambda x: abs(x),
    "sign": _sign,
    "floor": lambda x: x.call("floor"),
    "ceil": lambda x: x.call("ceil"),
    "trunc": lambda x: x.call("trunc"),
    "rint": lambda x: x.call("rint"),
    "sqrt": lambda x: x.call("sqrt"),
    **{name: getattr(transcendental, name) for name in transcendental.__all__},
    "digamma": _digamma,
    "bitwise_and": lambda x, y: x & y,
    "bitwise_or": lambda x, y: x | y,
    "bitwise_xor": lambda x, y: x ^ y,
    "invert": lambda x: ~x,
    "left_shift": lambda x, y: x << y,
    "right_shift": lambda x, y: x >> y,
    "less": lambda x, y: x < y,
    "less_equal": lambda x, y: x <= y,
    "equal": lambda x, y: x == y,
    "not_equal": lambda x, y: x != y,
    "isfinite": lambda x: abs(x) < math.inf,
}
_XP: Any = SimpleNamespace(**_NUMPY, where=where)
_COMPUTED = _NUMPY | {x.name: partial(x.run, _XP) for x in FORMULAS}


def _widening(function: Callable[..., Vector]) -> Callable[..., Vector]:
    """16-bit floats are computed in float32 and rounded after each operation, as NumPy does."""

    @wraps(function)
    def widened(*operands: Vector) -> Vector:
        dtype = operands[0].dtype
        if dtype not in HALVES:
            return function(*operands)
        result = function(*(cast(operand, "float32") for operand in operands))
        return cast(result, dtype) if result.is_floating else result

    return widened


_LLVM_REDUCTIONS = {
    "sum": {"float": "fadd", "int": "add", "uint": "add"},
    "prod": {"float": "fmul", "int": "mul", "uint": "mul"},
    "max": {"float": "fmax", "int": "smax", "uint": "umax"},
    "min": {"float": "fmin", "int": "smin", "uint": "umin"},
}


def _extremes(dtype: str) -> tuple[float, float]:
    if "float" in dtype:
        return -math.inf, math.inf
    lowest = -(2 ** (bits_of(dtype) - 1)) if dtype.startswith("int") else 0
    return lowest, lowest + 2 ** bits_of(dtype) - 1


def _reduction(
    name: str, combine: Callable[[Vector, Vector], Vector], identity: Callable[[str], float]
) -> dict[str, Callable[..., Vector]]:
    """A reduction's phases: an accumulator, each addition to it, and merging its lanes."""

    def start(dtype: str) -> Vector:
        # A chain of masks is slow, and 16-bit floats have no arithmetic of their own.
        carrier = {"bool": "uint32", **dict.fromkeys(HALVES, "float32")}.get(dtype, dtype)
        return Vector.constant(carrier, identity(dtype))

    def step(total: Vector, x: Vector, count: Int) -> Vector:
        return where(first_lanes(count), combine(total, cast(x, total.dtype)), total)

    def across(total: Vector) -> Vector:
        merged = total.reduce(_LLVM_REDUCTIONS[name][total.dtype.rstrip("123468")])
        if name in ("sum", "prod") or not total.is_floating:
            return merged
        return where((total != total).reduce("or"), math.nan, merged)

    def rows(dtype: str, totals: Int, count: Int) -> Vector:
        """`across` for `count` accumulators in memory, each into a lane, in the same order."""
        merged: list[Vector] = [
            load(dtype, totals, least(n, count - 1) * LANES, LANES) for n in range(LANES)
        ]
        while len(merged) > 1:
            half = len(merged) // 2
            picks = [lane // half * 2 * half + lane % half for lane in range(LANES)]
            merged = [
                combine(x.shuffle(picks, y), x.shuffle([n + half for n in picks], y))
                for x, y in zip(merged[::2], merged[1::2], strict=True)
            ]
        return merged[0]

    return {f"{name}_{phase.__name__}": phase for phase in (start, step, across, rows)}


BY_NAME: dict[str, Callable[..., Vector]] = {
    **{name: _widening(function) for name, function in _COMPUTED.items()},
    **_reduction("sum", _add, lambda dtype: 0),
    **_reduction("prod", lambda x, y: x * y, lambda dtype: 1),
    **_reduction("max", _maximum, lambda dtype: _extremes(dtype)[0]),
    **_reduction("min", _minimum, lambda dtype: _extremes(dtype)[1]),
    "where": where,
    "cast": cast,
    "copy": lambda x: x,
}
