"""What an update rule is: settings, and two functions on one tensor."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, ClassVar, TypeAlias

import numpy as np

from nnkit.autograd.tensor import Tensor
from nnkit.errors import ArgumentError
from nnkit.functional.arguments import require_counts
from nnkit.graph.primitives import Shape
from nnkit.ops.logic import where

State: TypeAlias = Mapping[str, Tensor]


class Rule(ABC):
    """Subclass it as a frozen dataclass: its fields are the settings that groups may override."""

    # Set it if `update` depends on its arguments and settings alone, and reads no tensor's value.
    # An uncompiled step then traces it once, and runs it as one pass, in place.
    is_pure: ClassVar[bool] = False
    # Clear it if `update` must see a whole matrix, and so cannot serve `touched_rows_only`.
    is_rowwise: ClassVar[bool] = True

    @abstractmethod
    def state(self) -> tuple[str, ...]:
        """The names of the tensors to keep for each weight. They have its shape and start at 0."""

    @abstractmethod
    def update(
        self, weight: Tensor, gradient: Tensor, state: State, lr: Tensor, step: Tensor
    ) -> tuple[Tensor, State]:
        """The new weight and state. `step` is a float64 count of this weight's updates, from 1.

        The other tensors share one dtype, float32 or wider.
        """

    def require_shape(self, name: str, shape: Shape) -> None:  # noqa: B027 (most take any shape)
        """Raises if the rule cannot train the parameter that has this name and shape."""


def flushed(average: Tensor) -> Tensor:
    """Zeroes what has all but decayed away. It would stay subnormal, on which processors crawl."""
    limits = np.finfo(average.dtype)
    return where(abs(average) < float(limits.smallest_normal / limits.eps), 0, average)


def bounded(square: Tensor) -> Tensor:
    """Keeps a sum of squares normal: infinity would never decay, and subnormals are slow."""
    limits = np.finfo(square.dtype)
    return square.clip(2 * float(limits.smallest_normal), float(limits.max))


def require_count(name: str, value: Any, least: int = 1) -> int:
    require_counts(least, **{name: value})
    return int(value)


def require_range(name: str, value: object, below: float = float("inf")) -> float:
    if not (isinstance(value, Real) and 0 <= float(value) < below):
        raise ArgumentError(f"expected {name} to be a number from 0 up to {below}, got {value!r}")
    return float(value)


def require_numbers(name: str, values: Any, count: int) -> tuple[float, ...]:
    """As a tuple, since a list could change unseen."""
    numbers = tuple(values) if isinstance(values, Iterable) else ()
    if len(numbers) != count or not all(isinstance(x, Real) and math.isfinite(x) for x in numbers):
        raise ArgumentError(f"expected {name} to be {count} finite numbers, got {values!r}")
    return tuple(map(float, numbers))
