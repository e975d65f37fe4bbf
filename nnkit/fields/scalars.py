"""`Scalar`: a bool, int, float or str that is part of a model's state."""

from __future__ import annotations

from typing import Any, Generic, Self, TypeVar, overload

import numpy as np

from nnkit.core.storage import TensorBase
from nnkit.errors import DTypeError
from nnkit.graph.sizes import fixed, is_symbolic

T = TypeVar("T", bool, int, float, str)


class Scalar(Generic[T]):
    """Declared in the class body, as `temperature = Scalar(float)`; reads as a plain value.

    It is saved and loaded with the model, and `reset` restores what the constructor gave it.
    """

    def __init__(self, kind: type[T], default: T | None = None) -> None:
        if kind not in (bool, int, float, str):
            raise DTypeError(f"a Scalar is a bool, int, float or str; got {kind!r}")
        self.kind: type[T] = kind
        self.default: T | None = default if default is None else self.admit(default, "the default")

    def admit(self, value: object, name: str) -> T:
        """`value` as this scalar's type. Only an int becomes another type: a float."""
        value = fixed(value) if is_symbolic(value) else value
        if isinstance(value, np.generic | np.ndarray | TensorBase) and value.size == 1:
            value = value.item()
        if type(value) is int and self.kind is float:
            value = float(value)
        if type(value) is not self.kind:
            raise DTypeError(f"expected {name} to be {self.kind.__name__}, got {value!r}")
        return value

    @staticmethod
    def same(first: object, second: object) -> bool:
        """Unlike `==`, finds NaN in NaN, and tells 0.0 from -0.0."""
        return repr(first) == repr(second)

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type) -> T: ...
    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self
        value = vars(instance).get(self._name, self.default)
        if value is None:
            raise AttributeError(f"{owner.__name__}.{self._name} has no value yet; assign one")
        return value

    def __set__(self, instance: object, value: T) -> None:
        vars(instance)[self._name] = self.admit(value, f"{type(instance).__name__}.{self._name}")
