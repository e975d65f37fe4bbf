"""NumPy's functions on `Lanes`, under the names that the primitives call them by."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

from nnkit.backends.cpu.library import elementary
from nnkit.backends.cpu.library.casts import HALVES, cast
from nnkit.backends.cpu.library.lanes import Builder, Lanes, Value, bits_of, first_lanes, where


def _add(x: Lanes, y: Lanes) -> Any:
    return x | y if x.dtype == "bool" else x + y


def _maximum(x: Lanes, y: Lanes) -> Any:
    return x | y if x.dtype == "bool" else where((x > y) | (x != x), x, y)


def _minimum(x: Lanes, y: Lanes) -> Any:
    return x & y if x.dtype == "bool" else where((x < y) | (x != x), x, y)


_COMPUTED: dict[str, Callable[..., Lanes]] = {
    "add": _add,
    "subtract": lambda x, y: x - y,
    "multiply": lambda x, y: x * y,
    "divide": lambda x, y: x / y,
    "power": lambda x, y: x.call("pow", y),
    "maximum": _maximum,
    "minimum": _minimum,
    "negative": lambda x: -x,
    "absolute": lambda x: x.call("fabs") if x.is_floating else where(x < 0, -x, x),
    "sqrt": lambda x: x.call("sqrt"),
    "exp": elementary.exp,
    "log": elementary.log,
    "tanh": elementary.tanh,
    "bitwise_and": lambda x, y: x & y,
    "bitwise_or": lambda x, y: x | y,
    "bitwise_xor": lambda x, y: x ^ y,
    "invert": lambda x: ~x,
    "right_shift": lambda x, y: x >> y,
    "less": lambda x, y: x < y,
    "less_equal": lambda x, y: x <= y,
    "equal": lambda x, y: x == y,
    "not_equal": lambda x, y: x != y,
    "isfinite": lambda x: x.call("fabs") < math.inf,
}


def _widening(function: Callable[..., Lanes]) -> Callable[..., Lanes]:
    """16-bit floats are computed in float32 and rounded after each operation, as NumPy does."""

    @wraps(function)
    def widened(*operands: Lanes) -> Lanes:
        dtype = operands[0].dtype
        if dtype not in HALVES:
            return function(*operands)
        result = function(*(cast(operand, "float32") for operand in operands))
        return cast(result, dtype) if result.is_floating else result

    return widened


_LLVM_REDUCTIONS = {
    "sum": {"float": "fadd", "int": "add", "uint": "add"},
    "max": {"float": "fmax", "int": "smax", "uint": "umax"},
    "min": {"float": "fmin", "int": "smin", "uint": "umin"},
}


def _extremes(dtype: str) -> tuple[float, float]:
    if "float" in dtype:
        return -math.inf, math.inf
    lowest = -(2 ** (bits_of(dtype) - 1)) if dtype.startswith("int") else 0
    return lowest, lowest + 2 ** bits_of(dtype) - 1


def _reduction(
    name: str, combine: Callable[[Lanes, Lanes], Lanes], identity: Callable[[str], float]
) -> dict[str, Callable[..., Lanes]]:
    """A reduction's three phases: an accumulator, each addition to it, and merging its lanes."""

    def start(builder: Builder, dtype: str) -> Lanes:
        if "float" in dtype:  # float64 sums do not drift, in whatever order they are added
            dtype = "float64" if name == "sum" or dtype == "float64" else "float32"
        carrier = "uint32" if dtype == "bool" else dtype  # a chain of masks is slow
        return Lanes.constant(builder, carrier, identity(dtype))

    def step(total: Lanes, x: Lanes, count: Value) -> Lanes:
        return where(first_lanes(x.builder, count), combine(total, cast(x, total.dtype)), total)

    def across(total: Lanes) -> Lanes:
        merged = total.reduce(_LLVM_REDUCTIONS[name][total.dtype.rstrip("123468")])
        if name == "sum" or not total.is_floating:
            return merged
        return where((total != total).reduce("or"), math.nan, merged)

    return {f"{name}_start": start, f"{name}_step": step, f"{name}_across": across}


BY_NAME: dict[str, Callable[..., Lanes]] = {
    **{name: _widening(function) for name, function in _COMPUTED.items()},
    **_reduction("sum", _add, lambda dtype: 0),
    **_reduction("max", _maximum, lambda dtype: _extremes(dtype)[0]),
    **_reduction("min", _minimum, lambda dtype: _extremes(dtype)[1]),
    "where": where,
    "cast": cast,
    "copy": lambda x: x,
}
