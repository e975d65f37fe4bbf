"""When two Python values count as the same for a compiled function."""

import enum
from pathlib import PosixPath, PurePosixPath, PureWindowsPath, WindowsPath
from types import BuiltinMethodType, EllipsisType, FunctionType, MethodType, ModuleType, NoneType

import numpy as np

from nnkit.autograd.base import TensorBase
from nnkit.graph.nodes import digest

# Exact types: a user's subclass may hold more than its `repr` shows.
_PLAIN = frozenset(
    {NoneType, EllipsisType, bool, int, float, complex, str, bytes, range, slice}
    | {PurePosixPath, PureWindowsPath, PosixPath, WindowsPath}
)


def is_plain(value: object) -> bool:
    """Whether `value` cannot change, and is known by its type and its `repr`."""
    if isinstance(value, np.generic):
        return type(value) is value.dtype.type is not np.void  # a record is a view
    return type(value) in _PLAIN or isinstance(value, enum.Enum | np.dtype)


def same(first: object, second: object) -> bool:
    """Unlike `==`, tells 1 from 1.0 and 0.0 from -0.0, finds NaN in NaN, and runs no user code."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, MethodType | BuiltinMethodType):  # each lookup makes a new one
        return first == second
    return is_plain(first) and repr(first) == repr(second)


def summary(value: object) -> object:
    """What must be equal for two objects to play the same part in two traces, their insides apart.

    A function may make an object anew on each call, and keep it.
    """
    if isinstance(value, tuple):
        return tuple(map(summary, tuple.__iter__(value)))
    if isinstance(value, TensorBase) and not value.is_mutable:
        return digest(value._data) if type(value._data) is np.ndarray else None
    if is_plain(value) or isinstance(value, TensorBase | type | ModuleType):
        return Known(value)
    if isinstance(value, int | float | str):  # a subclass
        return type(value), value.__getnewargs__()
    return Known(value.__code__) if isinstance(value, FunctionType) else type(value)


class Known:
    """A dictionary key for a plain value, or else for one particular object."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return hash(repr(self.value)) if is_plain(self.value) else id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Known) and same(self.value, other.value)

    def __repr__(self) -> str:
        return repr(self.value) if is_plain(self.value) else f"a {type(self.value).__name__}"
