"""Converts a tree's dtype and device."""

from typing import TypeVar

import numpy as np

from nnkit.autograd.conversion import parse_targets
from nnkit.autograd.tensor import Tensor
from nnkit.autograd.variable import narrow
from nnkit.errors import DTypeError
from nnkit.fields.casts import cast_if_safe
from nnkit.fields.tensors import Field
from nnkit.graph.dtypes import DType, DTypeLike, is_floating
from nnkit.visitors.visitor import Visitor

T = TypeVar("T")


class Convert(Visitor):
    visits_absent = True

    def __init__(self, dtype: DType | None, device: str | None) -> None:
        if dtype is not None and not is_floating(dtype):
            raise DTypeError(f"a model converts to a floating dtype only, got {dtype}")
        self.dtype, self.device = dtype, device

    def visit_tensor(self, name: str, tensor: Field) -> Tensor:
        data = tensor._data
        dtype = data.dtype
        if self.dtype is not None and is_floating(dtype):
            dtype = tensor.admitted(self.dtype)
        if type(data) is np.ndarray and dtype is not data.dtype and self.device in (None, "cpu"):
            array = cast_if_safe(data, dtype)
            if array is not None:
                return Tensor(array)
        if tensor.is_empty:
            return tensor.placeholder(dtype, self.device)
        return narrow(tensor, dtype, repr(name)).to(device=self.device)


def convert(
    tree: T, *targets: DTypeLike, dtype: DTypeLike | None = None, device: str | None = None
) -> T:
    """Gives the floating fields a dtype, moves all fields to a device, or both, in place.

    Raises `PrecisionError`, and changes nothing, if a finite value would overflow.
    """
    return Convert(*parse_targets([*targets, dtype, device])).apply(tree)
