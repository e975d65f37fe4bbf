"""`exp`, `log` and their kin as polynomials, since the C library takes one value at a time."""

import math
from collections.abc import Sequence

import numpy as np

from nnkit.backends.cpu.library.lanes import Lanes, where

# ln 2 in two parts. The first has few enough bits that its multiples are exact.
_LN2 = {32: (0.693359375, -2.1219444005469057e-4), 64: (0.6931471803691238, 1.9082149292705877e-10)}


def _polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    """The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.multiply_add(x, coefficient)
    return total


def _power_of_two(exponent: Lanes, dtype: str) -> Lanes:
    info = np.finfo(dtype)
    bits: Lanes = (exponent + (info.maxexp - 1)) << info.nmant
    return bits.view(dtype)


def _split_exp(x: Lanes) -> tuple[Lanes, Lanes]:
    """An integer `n` and a small `f` such that `exp(x)` is `2**n * (1 + f)`."""
    # Adding this leaves no bits for a fraction: the sum's low bits are the rounded integer.
    rounder = x.like(1.5 * 2.0 ** np.finfo(x.dtype).nmant)
    shifted = x.multiply_add(1 / math.log(2), rounder)
    whole = shifted - rounder
    high, low = _LN2[x.bits]
    rest = whole.multiply_add(-low, whole.multiply_add(-high, x))
    taylor = [1 / math.factorial(order) for order in range(2, 8 if x.bits == 32 else 14)]
    integer = f"int{x.bits}"
    fraction = (rest * rest).multiply_add(_polynomial(rest, taylor), rest)
    return shifted.view(integer) - rounder.view(integer), fraction


def exp(x: Lanes) -> Lanes:
    info = np.finfo(x.dtype)
    vanishes = x < math.log(info.smallest_subnormal) - 1
    highest = math.log(info.max) + 1
    exponent, fraction = _split_exp(where(vanishes, 0, where(x > highest, highest, x)))
    half = exponent >> 1  # two factors reach subnormals and infinity; one would not
    scaled = (fraction + 1) * _power_of_two(half, x.dtype) * _power_of_two(exponent - half, x.dtype)
    return where(vanishes, 0, scaled)


def tanh(x: Lanes) -> Lanes:
    size = x.call("fabs")
    exponent, fraction = _split_exp(2 * where(size > 20, 20, size))
    scale = _power_of_two(exponent, x.dtype)
    grown = scale.multiply_add(fraction, scale - 1)  # exp(2x) - 1, exact near zero
    ratio: Lanes = grown / (grown + 2)
    return ratio.call("copysign", x)


def log(x: Lanes) -> Lanes:
    info = np.finfo(x.dtype)
    subnormal = x < float(info.smallest_normal)
    bits = where(subnormal, x * 2.0**info.nmant, x).view(f"int{x.bits}")
    # x = 2**exponent * mantissa, with the mantissa between sqrt(1/2) and sqrt(2).
    exponent = (bits - x.like(math.sqrt(0.5)).view(bits.dtype)) >> info.nmant
    mantissa = (bits - (exponent << info.nmant)).view(x.dtype)
    whole = where(subnormal, exponent - info.nmant, exponent).convert("sitofp", x.dtype)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = [2 / order for order in range(1, 11 if x.bits == 32 else 23, 2)]
    high, low = _LN2[x.bits]
    small = whole.multiply_add(low, ratio * _polynomial(ratio * ratio, series))
    positive = where(x == math.inf, x, whole.multiply_add(high, small))
    return where(x > 0, positive, where(x == 0, x.like(-math.inf), math.nan))
