"""What an update rule is: settings, and two functions on one tensor."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from numbers import Real
from typing import ClassVar, TypeAlias

import numpy as np

from nnkit.autograd.ops.logic import where
from nnkit.autograd.tensor import Tensor
from nnkit.errors import ArgumentError

State: TypeAlias = Mapping[str, Tensor]


class Rule(ABC):
    """Subclass it as a frozen dataclass: its fields are the settings that groups may override."""

    # Set it if `update` depends on its arguments and settings alone, and reads no tensor's value.
    # An uncompiled step then traces it once, and runs it as one pass.
    is_pure: ClassVar[bool] = False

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


def flushed(average: Tensor) -> Tensor:
    """Zeroes what has all but decayed away. It would stay subnormal, on which processors crawl."""
    limits = np.finfo(average.dtype)
    return where(abs(average) < float(limits.smallest_normal / limits.eps), 0, average)


def require_range(name: str, value: object, below: float = float("inf")) -> float:
    if not (isinstance(value, Real) and 0 <= float(value) < below):
        raise ArgumentError(f"expected {name} to be a number from 0 up to {below}, got {value!r}")
    return float(value)
