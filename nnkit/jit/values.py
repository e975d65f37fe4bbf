"""When two Python values count as the same for a compiled function."""

import enum
from pathlib import PosixPath, PurePosixPath, PureWindowsPath, WindowsPath
from types import BuiltinMethodType, EllipsisType, MethodType, NoneType

import numpy as np

# Exact types: a user's subclass may hold more than its `repr` shows.
_PLAIN = frozenset(
    {NoneType, EllipsisType, bool, int, float, complex, str, bytes, range, slice}
    | {PurePosixPath, PureWindowsPath, PosixPath, WindowsPath}
)


def is_plain(value: object) -> bool:
    """Whether `value` cannot change, and is known by its type and its `repr`."""
    if isinstance(value, np.generic):
        return type(value) is value.dtype.type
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
