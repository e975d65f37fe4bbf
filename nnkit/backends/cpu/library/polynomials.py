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


@cache
def fitted_ratio(
    function: Callable[[float], float], high: float, above: int, below: int
) -> tuple[list[float], list[float]]:
    """Two polynomials of these degrees, whose ratio is close to the function from 0 to `high`."""
    points = (1 - np.cos(np.linspace(0, np.pi, 202)[1:-1])) / 2
    values = np.vectorize(function)(points * high)
    powers = points[:, None] ** np.arange(max(above, below) + 1)
    system = np.hstack([powers[:, : above + 1], -values[:, None] * powers[:, 1 : below + 1]])
    divisor = np.ones_like(points)
    for _ in range(8):  # each round divides by the last denominator, so the true error is fitted
        solution = np.linalg.lstsq(system / (values * divisor)[:, None], 1 / divisor)[0]
        top, bottom = solution[: above + 1], np.r_[1, solution[above + 1 :]]
        divisor = powers[:, : below + 1] @ bottom
    return (top / high ** np.arange(above + 1)).tolist(), (
        bottom / high ** np.arange(below + 1)
    ).tolist()


def from_c_library(name: str, x: Lanes, *others: Lanes) -> Lanes:
    """Slow but exact: for float64, and for the rare values that a polynomial cannot reach."""
    builder, result = x.builder, x.value
    function = name + "f" * (x.bits == 32)
    for lane in map(LANE_INDEX, range(LANES)):
        scalars = [builder.extract_element(operand.value, lane) for operand in (x, *others)]
        value = call_llvm(builder, function, scalars[0].type, *scalars)
        result = builder.insert_element(result, value, lane)
    return x.holding(result)
