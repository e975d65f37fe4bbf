"""The gamma and beta distributions, whose draws have implicit reparameterization gradients."""

from typing import Self

import numpy as np

from nnkit.autograd.custom import custom_op
from nnkit.autograd.tensor import Tensor
from nnkit.core.composite import composite
from nnkit.core.conversion import cast
from nnkit.core.promotion import TensorLike, as_tensor
from nnkit.distributions.distribution import NOT_NEGATIVE, POSITIVE, UNIT, Distribution
from nnkit.functional import random
from nnkit.graph.dtypes import FLOAT64
from nnkit.graph.primitives import Shape
from nnkit.ops.arithmetic import minimum
from nnkit.ops.elementary import digamma, lgamma
from nnkit.ops.logic import where
from nnkit.ops.shapes import Ints


class Gamma(Distribution):
    """From 0 up, with density proportional to `x**(concentration - 1) / exp(rate * x)`."""

    def __init__(
        self, concentration: TensorLike, rate: TensorLike, validate_args: bool = True
    ) -> None:
        self.concentration, self.rate = self._broadcast(
            concentration, rate, validate_args=validate_args
        )
        self._require("concentration", self.concentration, POSITIVE)
        self._require("rate", self.rate, POSITIVE)

    def rsample(self, sample_shape: Ints = ()) -> Tensor:
        x = _log_gamma_draw(self.concentration, self._shape(sample_shape)).exp() / self.rate
        return cast(x, self.rate.dtype).clip(float(np.finfo(self.rate.dtype).tiny))

    def log_prob(self, value: TensorLike) -> Tensor:
        x = self._as_value(value, self.rate, NOT_NEGATIVE)
        a, rate, wide = _in_float64(self.concentration, self.rate, x)
        nats = a * rate.log() + _times_log(a - 1, wide) - rate * wide - lgamma(a)
        return cast(nats, self.rate.dtype)

    def entropy(self) -> Tensor:
        a, rate = _in_float64(self.concentration, self.rate)
        return cast(a - rate.log() + lgamma(a) + (1 - a) * digamma(a), self.rate.dtype)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.rate

    @property
    def variance(self) -> Tensor:
        return self.mean / self.rate

    def _divergence_from(self, other: Self) -> Tensor:
        a, b, ratio = _in_float64(self.concentration, other.concentration, other.rate / self.rate)
        nats = (a - b) * digamma(a) - lgamma(a) + lgamma(b) - b * ratio.log() + a * (ratio - 1)
        return cast(nats, self.rate.dtype)


class Beta(Distribution):
    """From 0 to 1, with density proportional to `x**(c1 - 1) * (1 - x)**(c0 - 1)`."""

    def __init__(
        self, concentration1: TensorLike, concentration0: TensorLike, validate_args: bool = True
    ) -> None:
        self.concentration1, self.concentration0 = self._broadcast(
            concentration1, concentration0, validate_args=validate_args
        )
        self._require("concentration1", self.concentration1, POSITIVE)
        self._require("concentration0", self.concentration0, POSITIVE)
        self._dtype, self._wide = (
            self.concentration1.dtype,
            _in_float64(self.concentration1, self.concentration0),
        )

    def rsample(self, sample_shape: Ints = ()) -> Tensor:
        a, b = (_log_gamma_draw(x, self._shape(sample_shape)) for x in self._wide)
        limits = np.finfo(self._dtype)
        return cast((a - b).sigmoid(), self._dtype).clip(float(limits.tiny), 1 - float(limits.eps))

    def log_prob(self, value: TensorLike) -> Tensor:
        (a, b), x = self._wide, cast(self._as_value(value, self.concentration1, UNIT), FLOAT64)
        return cast(_times_log(a - 1, x) + _times_log(b - 1, 1 - x) - _log_beta(a, b), self._dtype)

    def entropy(self) -> Tensor:
        return cast(self._cross_entropy(*self._wide), self._dtype)

    @property
    def mean(self) -> Tensor:
        return self.concentration1 / (self.concentration1 + self.concentration0)

    @property
    def variance(self) -> Tensor:
        total = self.concentration1 + self.concentration0
        return self.mean * (self.concentration0 / total) / (total + 1)

    def _divergence_from(self, other: Self) -> Tensor:
        nats = self._cross_entropy(*other._wide) - self._cross_entropy(*self._wide)
        return cast(nats, self._dtype)

    def _cross_entropy(self, c: Tensor, d: Tensor) -> Tensor:
        """With `Beta(c, d)`."""
        a, b = self._wide
        expected_logs = (c - 1) * digamma(a) + (d - 1) * digamma(b) - (c + d - 2) * digamma(a + b)
        return _log_beta(c, d) - expected_logs


def _in_float64(*tensors: Tensor) -> list[Tensor]:
    """For a large concentration, the terms of these formulas almost cancel."""
    return [cast(x, FLOAT64) for x in tensors]


def _log_beta(a: Tensor, b: Tensor) -> Tensor:
    return lgamma(a) + lgamma(b) - lgamma(a + b)


def _times_log(factor: Tensor, x: Tensor) -> Tensor:
    return factor * where((factor == 0) & (x == 0), 1, x).log()


_PROPOSALS = 8  # each is accepted 19 times in 20, or more often


def _log_gamma_draw(concentration: Tensor, shape: Shape) -> Tensor:
    """The logarithms of draws with a rate of 1, in float64. The draws themselves may underflow."""
    a = cast(concentration, FLOAT64).broadcast_to(shape)
    noise = random.normal((_PROPOSALS, *shape), dtype=FLOAT64, device=a.device)
    units = random.uniform((_PROPOSALS + 1, *shape), dtype=FLOAT64, device=a.device)
    return _with_implicit_gradient(a, _marsaglia_tsang(a.detach(), noise, units))


@composite
def _marsaglia_tsang(a: Tensor, noise: Tensor, units: Tensor) -> Tensor:
    """Rejection sampling for `a + 1`, scaled down to `a`. No loop depends on the values."""
    d, log_units = a + 2 / 3, (-units).log1p()
    log_cubes = 3 * (noise / (9 * d).sqrt()).log1p()  # NaN is rejected
    accepted = log_units[1:] < noise.square() / 2 + d * (log_cubes - log_cubes.expm1())
    first = where(accepted, log_cubes, 0).take_along_axis(accepted.argmax(0, keepdims=True), 0)
    return d.log() + first[0] + log_units[0] / a


# Double-exponential quadrature from 0 to infinity, for a function that decays exponentially.
_GRID = np.arange(-22, 26) * 0.15
_NODES = np.exp(_GRID - np.exp(-_GRID))
_WEIGHTS = 0.15 * _NODES * (1 + np.exp(-_GRID))


@composite
def _slope(a: Tensor, log_x: Tensor) -> Tensor:
    """The derivative of `log_x` by `a`, at a fixed quantile.

    That is the integral of `(log(t) - digamma(a)) * density(t) / (x * density(x))` from `x` to
    either end of the support. It is taken over `u = log(t / x)`, where the density soon falls.
    """
    a, log_x = a[..., None], log_x[..., None]
    x = log_x.exp()
    rate = where(x > a + 1, x - a + x.sqrt(), (x - a).clip(None, 0) - minimum(a, a.sqrt()))
    step = 1 / rate.detach()
    u = step * as_tensor(_NODES, a)
    heights = (u + log_x - digamma(a)) * (a * u - x * u.expm1()).exp()
    return (heights * step * as_tensor(_WEIGHTS, a)).sum(-1)


_with_implicit_gradient = custom_op(
    lambda a, log_x: log_x, lambda g, out, a, _: (g * _slope(a, out), None)
)
