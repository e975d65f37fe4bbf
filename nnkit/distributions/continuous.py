"""The normal and uniform distributions."""

import math
from typing import Self

from nnkit.autograd.tensor import Tensor
from nnkit.core.composite import composite
from nnkit.core.promotion import TensorLike
from nnkit.distributions.distribution import FINITE, NOT_NAN, POSITIVE, Distribution, as_parameters
from nnkit.errors import ArgumentError, ShapeError
from nnkit.functional import random
from nnkit.graph.primitives import broadcast_shapes
from nnkit.ops.linalg import cholesky, solve_triangular
from nnkit.ops.logic import where
from nnkit.ops.repeating import diagonal, eye
from nnkit.ops.shapes import Ints

_LOG_ROOT_TAU = math.log(math.tau) / 2


class Normal(Distribution):
    """The normal distribution with mean `loc` and standard deviation `scale`."""

    def __init__(self, loc: TensorLike, scale: TensorLike, validate_args: bool = True) -> None:
        self.loc, self.scale = self._broadcast(loc, scale, validate_args=validate_args)
        self._require("loc", self.loc, FINITE)
        self._require("scale", self.scale, POSITIVE)

    def rsample(self, sample_shape: Ints = ()) -> Tensor:
        noise = random.normal(
            self._shape(sample_shape), dtype=self.loc.dtype, device=self.loc.device
        )
        return self.loc + self.scale * noise

    def log_prob(self, value: TensorLike) -> Tensor:
        return _normal_log_density(self._as_value(value, self.loc, NOT_NAN), self.loc, self.scale)

    def entropy(self) -> Tensor:
        return self.scale.log() + (_LOG_ROOT_TAU + 0.5)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self.scale.square()

    def _divergence_from(self, other: Self) -> Tensor:
        ratio, distance = self.scale / other.scale, (self.loc - other.loc) / other.scale
        return (ratio.square() + distance.square() - 1) / 2 - ratio.log()


@composite
def _normal_log_density(x: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
    return ((x - loc) / scale).square() * -0.5 - (scale.log() + _LOG_ROOT_TAU)


class MultivariateNormal(Distribution):
    """A normal distribution over vectors, given by `loc` and just one of the three matrices.

    `scale_tril` is the Cholesky factor of the covariance, and is the fastest.
    """

    def __init__(
        self,
        loc: TensorLike,
        covariance_matrix: TensorLike | None = None,
        precision_matrix: TensorLike | None = None,
        scale_tril: TensorLike | None = None,
        validate_args: bool = True,
    ) -> None:
        given = [x for x in (covariance_matrix, precision_matrix, scale_tril) if x is not None]
        if len(given) != 1:
            raise ArgumentError(
                "expected just one of covariance_matrix, precision_matrix, scale_tril"
            )
        loc, matrix = as_parameters(loc, given[0])
        if not loc.ndim or matrix.shape[-2:] != loc.shape[-1:] * 2:
            raise ShapeError(
                f"expected loc (..., n) and matrix (..., n, n), got {loc.shape} and {matrix.shape}"
            )
        batch_shape = broadcast_shapes(loc.shape[:-1], matrix.shape[:-2])
        super().__init__(batch_shape, loc.shape[-1:], validate_args)
        self._require("loc", loc, FINITE)
        self._require("the matrix", matrix, FINITE)
        if scale_tril is not None:
            self._require_that(matrix.triu(1) == 0, "a scale_tril with zeros above its diagonal")
            self._require("the diagonal of scale_tril", _diagonal(matrix), POSITIVE)
            matrix = matrix.tril()
        else:
            spread = _diagonal(matrix).abs().sqrt()
            tolerance = 1e-4 * spread[..., None] * spread[..., None, :]
            self._require_that((matrix - matrix.mT).abs() <= tolerance, "a symmetric matrix")
            matrix = cholesky(matrix) if precision_matrix is None else _factor_of_inverse(matrix)
        self.loc, self.scale_tril = loc.broadcast_to(self._shape()), matrix

    def rsample(self, sample_shape: Ints = ()) -> Tensor:
        noise = random.normal(
            self._shape(sample_shape), dtype=self.loc.dtype, device=self.loc.device
        )
        return self.loc + (noise[..., None, :] @ self.scale_tril.mT)[..., 0, :]

    def log_prob(self, value: TensorLike) -> Tensor:
        distance = self._squared_distance(self._as_value(value, self.loc, NOT_NAN))
        return distance * -0.5 - self._log_volume() - _LOG_ROOT_TAU * self.event_shape[0]

    def entropy(self) -> Tensor:
        nats = self._log_volume() + (_LOG_ROOT_TAU + 0.5) * self.event_shape[0]
        return nats.broadcast_to(self.batch_shape)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self.scale_tril.square().sum(-1).broadcast_to(self._shape())

    @property
    def covariance_matrix(self) -> Tensor:
        """The covariance, however it was given."""
        return (self.scale_tril @ self.scale_tril.mT).broadcast_to(self._shape() + self.event_shape)

    def _log_volume(self) -> Tensor:
        return _diagonal(self.scale_tril).log().sum(-1)

    def _squared_distance(self, x: Tensor) -> Tensor:
        """Mahalanobis's. Vectors that share a matrix are the columns of one system."""
        offsets, factor = x - self.loc, self.scale_tril
        shared = offsets.ndim + 1 - factor.ndim
        columns = offsets.reshape(math.prod(offsets.shape[:shared]), *offsets.shape[shared:])
        solved = solve_triangular(factor, columns.moveaxis(0, -1), upper=False)
        return solved.square().sum(-2).moveaxis(-1, 0).reshape(offsets.shape[:-1])

    def _divergence_from(self, other: Self) -> Tensor:
        relative = solve_triangular(other.scale_tril, self.scale_tril, upper=False)
        spread = relative.square().sum((-2, -1)) + other._squared_distance(self.loc)
        return (spread - self.event_shape[0]) / 2 + other._log_volume() - self._log_volume()


def _diagonal(matrix: Tensor) -> Tensor:
    return diagonal(matrix, 0, -2, -1)


def _factor_of_inverse(matrix: Tensor) -> Tensor:
    """With both axes reversed, a Cholesky factor is upper: `matrix = U @ U.mT`."""
    upper = cholesky(matrix.flip((-2, -1))).flip((-2, -1))
    identity = eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    return solve_triangular(upper.mT, identity, upper=False)


class Uniform(Distribution):
    """Evenly spread from `low` up to `high`, which is never drawn."""

    def __init__(self, low: TensorLike, high: TensorLike, validate_args: bool = True) -> None:
        self.low, self.high = self._broadcast(low, high, validate_args=validate_args)
        self._width = self.high - self.low
        self._require("high - low", self._width, POSITIVE)

    def rsample(self, sample_shape: Ints = ()) -> Tensor:
        unit = random.uniform(
            self._shape(sample_shape), dtype=self.low.dtype, device=self.low.device
        )
        x = self.low + self._width * unit
        return where(x < self.high, x, self.low)  # rounding may reach it

    def log_prob(self, value: TensorLike) -> Tensor:
        x = self._as_value(value, self.low, None)
        self._require_that((x >= self.low) & (x <= self.high), "values from low to high")
        return where((x >= self.low) & (x < self.high), -self._width.log(), -math.inf)

    def entropy(self) -> Tensor:
        return self._width.log()

    @property
    def mean(self) -> Tensor:
        return self.low + self._width / 2

    @property
    def variance(self) -> Tensor:
        return self._width.square() / 12

    def _divergence_from(self, other: Self) -> Tensor:
        is_covered = (other.low <= self.low) & (self.high <= other.high)
        return where(is_covered, (other._width / self._width).log(), math.inf)
