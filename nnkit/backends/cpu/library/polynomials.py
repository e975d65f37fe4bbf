"""Polynomials on `Lanes`. They stand in for the C library, which takes one value at a time."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from nnkit.backends.cpu.library.lanes import LANE_INDEX, Lanes, call_llvm
from nnkit.backends.cpu.target import LANES


def polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    """The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.multiply_add(x, coefficient)
    return total


@cache
def fitted(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """Coefficients that are close to the best possible over an interval."""
    series = Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return [float(coefficient) for coefficient in series.convert(kind=Polynomial).coef]


def from_c_library(name: str, x: Lanes, *others: Lanes) -> Lanes:
    """Slow but exact: for float64, and for the rare values that a polynomial cannot reach."""
    builder, result = x.builder, x.value
    function = name + "f" * (x.bits == 32)
    for lane in map(LANE_INDEX, range(LANES)):
        scalars = [builder.extract_element(operand.value, lane) for operand in (x, *others)]
        value = call_llvm(builder, function, scalars[0].type, *scalars)
        result = builder.insert_element(result, value, lane)
    return x.holding(result)
