"""What all distributions share: shapes, the checks of parameters and values, and KL divergence."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Self

from nnkit.autograd.tensor import Tensor
from nnkit.core.composite import composite
from nnkit.core.conversion import cast, snapshot, widen
from nnkit.core.dispatch import check
from nnkit.core.modes import no_grad
from nnkit.core.promotion import TensorLike, as_floating, as_tensor, unify
from nnkit.errors import ArgumentError, DTypeError, ShapeError
from nnkit.graph.primitives import Shape, broadcast_shapes
from nnkit.ops.shapes import Ints, as_shape


class Interval(NamedTuple):
    words: str
    low: float
    high: float
    is_closed: bool


FINITE = Interval("finite", -math.inf, math.inf, False)
POSITIVE = Interval("positive and finite", 0, math.inf, False)
NOT_NEGATIVE = Interval("at least 0", 0, math.inf, True)
NOT_NAN = Interval("a number", -math.inf, math.inf, True)
UNIT = Interval("from 0 to 1", 0, 1, True)


def _holds(x: Any, low: float, high: float, is_closed: bool) -> Any:
    return (x >= low) & (x <= high) if is_closed else (x > low) & (x < high)


@composite
def _all_hold(x: Tensor, low: float, high: float, is_closed: bool) -> Tensor:
    return _holds(x, low, high, is_closed).all()  # type: ignore[no-any-return]


def as_parameters(*values: TensorLike) -> list[Tensor]:
    """Their present values, in one dtype of 32 bits or more."""
    return [snapshot(widen(as_floating(x))) for x in unify(*values)]


class Distribution:
    """A batch of distributions, of `batch_shape`, over values of `event_shape`.

    Like a tensor, it is a value: make it in `forward`. It computes in float32 or wider. Invalid
    parameters, and values outside the support, raise unless it is made with `validate_args=False`.
    """

    _is_distribution = True  # for the walker, which refuses one as it does a bare tensor

    def __init__(self, batch_shape: Shape, event_shape: Shape, validate_args: bool) -> None:
        self.batch_shape, self.event_shape = batch_shape, event_shape
        self._validates = validate_args

    def sample(self, sample_shape: Ints = ()) -> Tensor:
        """Draws of shape `sample_shape + batch_shape + event_shape`, with no gradient."""
        with no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Ints = ()) -> Tensor:
        """`sample`, with gradients that flow to the parameters. Discrete distributions lack it."""
        raise DTypeError(
            f"the draws of a {type(self).__name__} have no gradient; call sample(), and "
            "differentiate their log_prob"
        )

    def log_prob(self, value: TensorLike) -> Tensor:
        """The logarithm of the density or probability of each event in `value`."""
        raise NotImplementedError

    def entropy(self) -> Tensor:
        """In nats, of shape `batch_shape`."""
        raise NotImplementedError

    @property
    def mean(self) -> Tensor:
        """The expected value."""
        raise DTypeError(f"a {type(self).__name__} has no mean")

    @property
    def variance(self) -> Tensor:
        """That of each element of an event."""
        raise DTypeError(f"a {type(self).__name__} has no variance")

    @property
    def stddev(self) -> Tensor:
        """The root of `variance`."""
        return self.variance.sqrt()

    def _divergence_from(self, other: Self) -> Tensor:
        raise NotImplementedError

    def _shape(self, sample_shape: Ints = ()) -> Shape:
        return *as_shape(sample_shape), *self.batch_shape, *self.event_shape

    def _broadcast(self, *values: TensorLike, validate_args: bool) -> list[Tensor]:
        """Sets up a distribution over numbers, and gives its parameters in one shape."""
        tensors = as_parameters(*values)
        shape = broadcast_shapes(*[x.shape for x in tensors])
        Distribution.__init__(self, shape, (), validate_args)
        return [x if x.shape is shape else x.broadcast_to(shape) for x in tensors]

    def _require(self, name: str, x: Tensor, interval: Interval) -> None:
        if self._validates:
            x, bounds = x.detach(), interval[1:]
            wanted = f"expected {name} of a {type(self).__name__} to be {interval.words}"

            def failure(values: Any) -> ArgumentError:
                return ArgumentError(f"{wanted}, got {values[~_holds(values, *bounds)][0]}")

            check(_all_hold(x, *bounds), failure, x)

    def _require_that(self, holds: Tensor, wanted: str) -> None:
        if self._validates:
            name = type(self).__name__
            check(holds.all(), lambda: ArgumentError(f"expected a {name} to get {wanted}"))

    def _as_value(self, value: TensorLike, like: Tensor, support: Interval | None) -> Tensor:
        x = as_tensor(value, like)
        x = widen(x) if x.is_floating else cast(x, like.dtype)
        if self.event_shape and x.shape[-len(self.event_shape) :] != self.event_shape:
            raise ShapeError(f"expected values that end in {self.event_shape}, got {x.shape}")
        if support:
            self._require("each value", x, support)
        return x

    def __repr__(self) -> str:
        shapes = f"batch_shape={self.batch_shape}, event_shape={self.event_shape}"
        return f"{type(self).__name__}({shapes})"


class Independent(Distribution):
    """Takes the last `reinterpreted_batch_ndims` axes of a batch as parts of one event."""

    def __init__(self, base_distribution: Distribution, reinterpreted_batch_ndims: int) -> None:
        shape, count = base_distribution.batch_shape, reinterpreted_batch_ndims
        if not 0 <= count <= len(shape):
            raise ArgumentError(
                f"expected 0 to {len(shape)} axes of the batch {shape}, got {count}"
            )
        self.base_dist, self._axes = base_distribution, tuple(range(-count, 0))
        kept = len(shape) - count
        super().__init__(shape[:kept], shape[kept:] + base_distribution.event_shape, False)

    def sample(self, sample_shape: Ints = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Ints = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: TensorLike) -> Tensor:
        return self.base_dist.log_prob(value).sum(self._axes)

    def entropy(self) -> Tensor:
        return self.base_dist.entropy().sum(self._axes)

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance

    def _divergence_from(self, other: Self) -> Tensor:
        return kl_divergence(self.base_dist, other.base_dist).sum(self._axes)


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The Kullback-Leibler divergence of `p` from `q`, which are of one family."""
    family = getattr(type(p), "_divergence_from", Distribution._divergence_from)
    if family is Distribution._divergence_from or getattr(type(q), "_divergence_from", 0) != family:
        raise DTypeError(
            f"there is no formula for a {type(p).__name__} and a {type(q).__name__}; for an "
            "estimate, write (p.log_prob(x := p.rsample((1000,))) - q.log_prob(x)).mean(0)"
        )
    if p.event_shape != q.event_shape:
        raise ShapeError(f"expected events of one shape, got {p.event_shape} and {q.event_shape}")
    return p._divergence_from(q)
