"""Converts a tree's dtype and device."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeAlias, TypedDict, TypeVar

import numpy as np

from nnkit.autograd.tensor import Tensor
from nnkit.checkpoint.casting import cast_all
from nnkit.core.conversion import parse_targets
from nnkit.core.promotion import narrow
from nnkit.core.storage import Quantized
from nnkit.errors import ArgumentError, DTypeError
from nnkit.fields.quantized import placed, retyped
from nnkit.fields.tensors import Field
from nnkit.graph.dtypes import DType, DTypeLike, is_floating
from nnkit.visitors.changes import Changes
from nnkit.visitors.copy import copy as copied
from nnkit.visitors.members import Tree, members
from nnkit.visitors.names import selected
from nnkit.visitors.visitor import Visitor

T = TypeVar("T")
Target: TypeAlias = tuple[DType | None, str | None]  # None keeps a field's own
Exceptions: TypeAlias = Mapping[str, DTypeLike | None]


class Conversion(TypedDict, total=False):
    """The options of `convert`."""

    dtype: DTypeLike | None
    device: str | None
    exceptions: Exceptions | None
    copy: bool


class Convert(Visitor):
    """Fields that stay on the CPU are cast together after the visit, which is much faster."""

    visits_absent = True

    def __init__(self, usual: Target, by_name: Mapping[str, Target]) -> None:
        self.usual, self.by_name = usual, by_name
        self._waiting: dict[tuple[DType, DType], dict[str, Field]] = defaultdict(dict)

    def visit_tensor(self, name: str, tensor: Field) -> Tensor | None:
        data, (wanted, device) = tensor._data, self.by_name.get(name, self.usual)
        dtype = data.dtype
        if wanted is not None and is_floating(dtype):
            dtype = tensor.admitted(wanted)
        if type(data) is np.ndarray and dtype != data.dtype:
            if device not in (None, "cpu"):
                return Tensor.wrap(cast_all({name: data}, dtype)[0]).to(device=device)
            self._waiting[data.dtype, dtype][name] = tensor
            return None
        if tensor.is_empty:
            return tensor.placeholder(dtype, device)
        if type(data) is Quantized:
            return placed(retyped(data, dtype, repr(name)), device)
        return narrow(tensor, dtype, repr(name)).to(device=device)

    def changes(self, tree: Tree, *others: Tree) -> Changes:
        changes = super().changes(tree, *others)
        for (_, dtype), fields in self._waiting.items():
            arrays = cast_all({name: field._data for name, field in fields.items()}, dtype)
            for (name, field), array in zip(fields.items(), arrays, strict=True):
                changes.set_tensor(field, Tensor.wrap(array), name)
        return changes


def convert(
    tree: T,
    *targets: DTypeLike,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    exceptions: Exceptions | None = None,
    copy: bool = False,
) -> T:
    """Gives the floating fields a dtype, moves all fields to a device, or both.

    `exceptions` maps patterns to another dtype or device, or to None for fields to leave alone.
    The tree is changed in place, unless `copy` asks for a new one. Raises `PrecisionError`, and
    changes nothing, if a finite value would overflow.
    """
    usual = _target([*targets, dtype, device])
    visitor = Convert(usual, _excepted(tree, exceptions, usual) if exceptions else {})
    return visitor.apply(copied(tree) if copy else tree)


def _target(given: list[DTypeLike | None]) -> Target:
    dtype, device = parse_targets(given)
    if dtype is not None and not is_floating(dtype):
        raise DTypeError(f"a model converts to a floating dtype only, got {dtype}")
    return dtype, device


def _excepted(tree: Tree, exceptions: Exceptions, usual: Target) -> dict[str, Target]:
    if not isinstance(exceptions, Mapping):
        raise ArgumentError(
            f'expected exceptions such as {{"head": "float32"}}, got {exceptions!r}'
        )
    everything = members(tree)
    claims: dict[str, tuple[str, Target]] = {}
    for pattern, given in exceptions.items():
        dtype, device = _target([given])
        if given is not None:
            dtype, device = usual[0] if dtype is None else dtype, device or usual[1]
        for name in sorted(selected(everything, pattern)):
            earlier, target = claims.setdefault(name, (pattern, (dtype, device)))
            if str(target) != str((dtype, device)):  # to NumPy, None equals float64
                raise ArgumentError(
                    f"the exceptions {earlier!r} and {pattern!r} disagree about {name!r}; "
                    "narrow one of them"
                )
    return {name: target for name, (_, target) in claims.items()}
