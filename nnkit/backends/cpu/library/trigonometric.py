"""The circular functions and their inverses, to within a few last places."""

import math

from nnkit.backends.cpu.library.casts import cast
from nnkit.backends.cpu.library.lanes import Lanes, unless_any, where
from nnkit.backends.cpu.library.polynomials import fitted, from_c_library, polynomial

__all__ = ["arccos", "arcsin", "arctan", "arctan2", "cos", "sin", "tan"]

# Pi in two parts. The first has few enough bits that its multiples are exact up to the limit.
_PI_HIGH = round(math.pi * 2**26) / 2**26
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)
_LARGEST_REDUCIBLE = 2.0**22


def _sin_over_root(square: float) -> float:
    return math.sin(math.sqrt(square)) / math.sqrt(square)


def _wave(name: str, x: Lanes, phase: float) -> Lanes:
    """`sin(x + phase * pi)`."""
    if x.bits == 64:
        return from_c_library(name, x)
    wide, rounder = cast(x, "float64"), 1.5 * 2.0**52
    shifted = wide.multiply_add(1 / math.pi, phase) + rounder  # its last bit counts half turns
    turns = shifted - rounder - phase
    rest = cast(turns.multiply_add(-_PI_LOW, turns.multiply_add(-_PI_HIGH, wide)), x.dtype)
    value = rest * polynomial(rest * rest, fitted(_sin_over_root, 0, math.pi**2 / 4, 5))
    flip = cast(shifted.view("uint64"), "uint32") << 31
    quick = (value.view("uint32") ^ flip).view(x.dtype)
    return unless_any(abs(x) > _LARGEST_REDUCIBLE, quick, lambda: from_c_library(name, x))


def sin(x: Lanes) -> Lanes:
    return where(x == 0, x, _wave("sin", x, 0))


def cos(x: Lanes) -> Lanes:
    return _wave("cos", x, 0.5)


def tan(x: Lanes) -> Lanes:
    ratio: Lanes = sin(x) / cos(x)
    return ratio


def _atan_over_root(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


def arctan2(y: Lanes, x: Lanes) -> Lanes:
    if x.bits == 64:
        return from_c_library("atan2", y, x)
    steep = abs(y) > abs(x)
    short, long = where(steep, abs(x), abs(y)), where(steep, abs(y), abs(x))
    slope = where(short == long, where(long == 0, x.like(0), 1), short / long)
    angle = slope * polynomial(slope * slope, fitted(_atan_over_root, 0, 1, 9))
    angle = where(steep, math.pi / 2 - angle, angle)
    return where(x.view("int32") < 0, math.pi - angle, angle).call("copysign", y)


def arctan(x: Lanes) -> Lanes:
    return arctan2(x, x.like(1))


def arcsin(x: Lanes) -> Lanes:
    return arctan2(x, ((1 - x) * (1 + x)).call("sqrt"))


def arccos(x: Lanes) -> Lanes:
    return arctan2(((1 - x) * (1 + x)).call("sqrt"), x)
