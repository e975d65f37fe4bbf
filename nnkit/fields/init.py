"""Reset rules. A rule is any callable `(rng, shape) -> array`, where `rng` is a NumPy generator."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nnkit.graph.primitives import Shape

ResetRule: TypeAlias = Callable[["np.random.Generator", Shape], Any]


@dataclass(frozen=True, eq=False)
class Constant:
    """A number, or an array with the shape of the field or of its last axes."""

    value: Any

    def __call__(self, rng: np.random.Generator, shape: Shape) -> NDArray[Any]:
        return np.broadcast_to(self.value, shape)

    def __deepcopy__(self, memo: object) -> Constant:
        return self


@dataclass(frozen=True)
class Uniform:
    """Uniform from `low` to `high`. With one argument, from minus that bound to plus it."""

    low: float
    high: float | None = None

    def __call__(self, rng: np.random.Generator, shape: Shape) -> NDArray[Any]:
        low, high = (-self.low, self.low) if self.high is None else (self.low, self.high)
        return np.asarray(rng.random(shape, np.float32) * (high - low) + low)


@dataclass(frozen=True)
class Normal:
    """Gaussian. The spread comes first, since the mean is nearly always 0."""

    std: float = 1.0
    mean: float = 0.0

    def __call__(self, rng: np.random.Generator, shape: Shape) -> NDArray[Any]:
        return np.asarray(rng.standard_normal(shape, np.float32) * self.std + self.mean)


zeros = Constant(False)  # every dtype holds a bool exactly
ones = Constant(True)
