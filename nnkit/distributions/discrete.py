"""The categorical and Bernoulli distributions."""

import math
from typing import Self

import numpy as np

from nnkit.autograd.tensor import Tensor
from nnkit.core.composite import composite
from nnkit.core.conversion import cast
from nnkit.core.promotion import TensorLike, as_tensor
from nnkit.distributions.distribution import (
    FINITE,
    NOT_NAN,
    NOT_NEGATIVE,
    POSITIVE,
    UNIT,
    Distribution,
    as_parameters,
)
from nnkit.errors import ArgumentError, ShapeError
from nnkit.functional import binary_cross_entropy_with_logits, log_sigmoid, log_softmax, random
from nnkit.graph.dtypes import INT64
from nnkit.graph.primitives import broadcast_shapes
from nnkit.ops.bounds import checked_indices
from nnkit.ops.gathering import take_checked
from nnkit.ops.joining import stack
from nnkit.ops.logic import where
from nnkit.ops.shapes import Ints


def _either(probs: TensorLike | None, logits: TensorLike | None) -> Tensor:
    given = [x for x in (probs, logits) if x is not None]
    if len(given) != 1:
        raise ArgumentError("expected either probs= or logits=")
    return as_parameters(*given)[0]


def _within_unit(probs: Tensor) -> Tensor:
    """As in PyTorch, a probability that has rounded to 0 or 1 keeps a finite logarithm."""
    eps = float(np.finfo(probs.dtype).eps)
    return probs.clip(eps, 1 - eps)


class Categorical(Distribution):
    """Over the positions of the last axis of `probs` or `logits`, which need not be normalized.

    A logit of -inf rules its class out. Note that the first positional argument is `probs`.
    """

    _probs: Tensor | None = None  # if they were given

    def __init__(
        self,
        probs: TensorLike | None = None,
        logits: TensorLike | None = None,
        validate_args: bool = True,
    ) -> None:
        given = _either(probs, logits)
        if not given.ndim or given.shape[-1] == 0:
            raise ShapeError(f"expected a last axis of one or more classes, got {given.shape}")
        super().__init__(given.shape[:-1], (), validate_args)
        if probs is not None:
            self._require("probs", given, NOT_NEGATIVE)
            self._require("the sum of probs", total := given.sum(-1, keepdims=True), POSITIVE)
            self._probs = given / total
            self.logits = _within_unit(self._probs).log()
        else:
            self._require("the largest logit", given.detach().max(-1), FINITE)
            self.logits = log_softmax(given)

    @property
    def probs(self) -> Tensor:
        """The probability of each class."""
        return self.logits.exp() if self._probs is None else self._probs

    def _exact_logits(self) -> Tensor:
        return self.logits if self._probs is None else self._probs.detach().log()

    def sample(self, sample_shape: Ints = ()) -> Tensor:
        shape = *self._shape(sample_shape), self.logits.shape[-1]
        return random.categorical(self._exact_logits().broadcast_to(shape))

    def log_prob(self, value: TensorLike) -> Tensor:
        labels = as_tensor(value, self.logits)
        if labels.dtype.kind not in "iu":
            whole = cast(labels, INT64)
            self._require_that(whole == labels, "whole numbers as values")
            labels = whole
        return _picked(self.logits, labels)

    def entropy(self) -> Tensor:
        return _entropy(self.probs, self.logits)

    def _divergence_from(self, other: Self) -> Tensor:
        if self.logits.shape[-1] != other.logits.shape[-1]:
            counts = self.logits.shape[-1], other.logits.shape[-1]
            raise ShapeError("expected as many classes in both, got {} and {}".format(*counts))
        uncovered = ((self.probs > 0) & other._exact_logits().isinf()).any(-1)
        nats = _entropy(self.probs, other.logits) - self.entropy()
        return where(uncovered, math.inf, nats)


@composite
def _picked(logits: Tensor, labels: Tensor) -> Tensor:
    labels = checked_indices(labels, logits.shape[-1], "the classes", lowest=0)
    shape = broadcast_shapes(labels.shape, logits.shape[:-1])
    lines = logits.broadcast_to((*shape, logits.shape[-1]))
    return take_checked(lines, labels.broadcast_to(shape)[..., None], len(shape))[..., 0]


@composite
def _entropy(probs: Tensor, logits: Tensor) -> Tensor:
    """The cross-entropy along the last axis. A class that is ruled out counts for nothing."""
    return -(probs * where(logits == -math.inf, 0, logits)).sum(-1)


class Bernoulli(Distribution):
    """Over 0.0 and 1.0, where 1 has the probability `probs`, or `sigmoid(logits)`."""

    _probs: Tensor | None = None  # if they were given

    def __init__(
        self,
        probs: TensorLike | None = None,
        logits: TensorLike | None = None,
        validate_args: bool = True,
    ) -> None:
        given = _either(probs, logits)
        super().__init__(given.shape, (), validate_args)
        if probs is not None:
            self._require("probs", given, UNIT)
            self._probs, within = given, _within_unit(given)
            self.logits = within.log() - (-within).log1p()
        else:
            self._require("logits", given, NOT_NAN)
            self.logits = given

    @property
    def probs(self) -> Tensor:
        """The probability of 1."""
        return self.logits.sigmoid() if self._probs is None else self._probs

    def sample(self, sample_shape: Ints = ()) -> Tensor:
        return cast(random.bernoulli(self.probs, self._shape(sample_shape)), self.logits.dtype)

    def log_prob(self, value: TensorLike) -> Tensor:
        x = self._as_value(value, self.logits, None)
        self._require_that((x == 0) | (x == 1), "values of 0 or 1")
        return -binary_cross_entropy_with_logits(*_alike(self.logits, x), reduction="none")

    def entropy(self) -> Tensor:
        return self._as_categorical().entropy()

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def _divergence_from(self, other: Self) -> Tensor:
        return self._as_categorical()._divergence_from(other._as_categorical())

    def _as_categorical(self) -> Categorical:
        if self._probs is not None:
            return Categorical(stack([1 - self.probs, self.probs], -1), None, False)
        return Categorical(None, log_sigmoid(stack([-self.logits, self.logits], -1)), False)


def _alike(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    shape = broadcast_shapes(x.shape, y.shape)
    return x.broadcast_to(shape), y.broadcast_to(shape)
