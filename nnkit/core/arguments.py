"""A call's arguments as a cache of traces sees them: a key, and the arrays that may change."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from nnkit.backends.large import LARGE
from nnkit.core.modes import modes
from nnkit.core.storage import TensorBase
from nnkit.graph.dtypes import is_supported
from nnkit.graph.primitives import Array

_SIMPLE_SETTINGS = frozenset({type(None), bool, int, str})
_LONGEST_SETTING = 16


class Plain(TensorBase):
    """A NumPy array among the arguments, which has yet to take its dtype from a tensor."""

    __slots__ = ()
    is_weak = True

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("the array is used as a setting, so a trace cannot stand in for it")

    __hash__ = TensorBase.__hash__


def describe(
    arguments: Sequence[Any], key: list[object]
) -> tuple[object, list[TensorBase], list[Array]] | None:
    """Completes `key`, which is equal for calls that one trace serves; then the tensors and arrays.

    Gives None unless each argument is on the CPU, or is a small setting.
    """
    tensors, arrays = [], []
    for argument in arguments:
        if type(argument) in _SIMPLE_SETTINGS:
            key += type(argument), argument
            continue
        if type(argument) is np.ndarray and is_supported(argument.dtype):
            argument = Plain._holding(_kept(argument))
        data = getattr(argument, "_data", None)
        if type(data) is np.ndarray and isinstance(argument, TensorBase):
            key += data.shape, data.strides, data.dtype, argument.is_weak, argument._tracked
            tensors.append(argument)
            arrays.append(data)
        elif setting := _setting_key(argument):
            key.append(setting)
        else:
            return None
    return tuple(key), tensors, arrays


def _kept(array: Array) -> Array:
    """The array as a kernel can read it, and as a backward pass will still find it."""
    if (
        array.size >= LARGE
        and array.flags.aligned
        and array.dtype.isnative
        and not modes.grad_enabled
    ):
        return array
    # In the order of a tensor made from it, which decides how NumPy rounds a sum.
    return array.astype(array.dtype.newbyteorder("="), order="C")


def _setting_key(setting: object) -> object:
    """Equal for settings that act alike; None for what is no small, plain value."""
    kind = type(setting)
    if kind in _SIMPLE_SETTINGS or isinstance(setting, np.dtype):
        return kind, setting
    if kind is float or isinstance(setting, np.generic):
        return kind, setting or str(setting)  # the sign of a zero counts
    if isinstance(setting, tuple | list) and len(setting) <= _LONGEST_SETTING:
        items = tuple(map(_setting_key, setting))
        return None if None in items else (kind, items)
    return None
