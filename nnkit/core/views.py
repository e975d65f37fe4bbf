"""The unchecked views and their adjoints, which the backward pass itself is made of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from nnkit.core.dispatch import apply
from nnkit.core.tape import Op, SliceGradient
from nnkit.graph import primitives
from nnkit.graph.primitives import BasicKey, Shape

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor

_reshape = Op(primitives.reshape, lambda g, operand_shape: reshape_unchecked(g, operand_shape))
_broadcast_to = Op(primitives.broadcast_to, lambda g: g)
_copy = Op(primitives.copy, lambda g: g)
_basic_slice = Op(primitives.basic_slice, lambda g, key: SliceGradient(g, key))
_assemble = Op(primitives.assemble, lambda g, position, keys: basic_slice(g, keys[position]))


def copied(x: Tensor) -> Tensor:
    """The same values, contiguous in memory of their own."""
    return apply(_copy, x)


def broadcast_unchecked(x: Tensor, shape: Shape) -> Tensor:
    """`broadcast_to` for a shape that is known to fit."""
    return apply(_broadcast_to, x, shape=shape)


def reshape_unchecked(x: Tensor, shape: Shape) -> Tensor:
    """`reshape` for a shape that is known to fit."""
    return apply(_reshape, x, shape=shape)


def basic_slice(x: Tensor, key: BasicKey) -> Tensor:
    """Basic indexing by a key that is known to fit."""
    return apply(_basic_slice, x, key=key)


def along(axis: int, item: int | slice) -> BasicKey:
    """The key that applies `item` to one axis."""
    return *[slice(None)] * axis, item, ...


def assemble(shape: Shape, pieces: Sequence[Tensor], keys: Sequence[BasicKey]) -> Tensor:
    """A tensor made of pieces of one dtype, whose keys cover it exactly once."""
    return apply(_assemble, *pieces, shape=shape, keys=tuple(keys), adding=False)


def add_slices(shape: Shape, slices: Sequence[SliceGradient]) -> Tensor:
    pieces, keys = zip(*slices, strict=True)
    return apply(_assemble, *pieces, shape=shape, keys=keys, adding=True)
