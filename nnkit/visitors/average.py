"""Averages trees."""

from typing import TypeVar

from nnkit.autograd.tensor import Tensor
from nnkit.errors import ArgumentError
from nnkit.fields.tensors import Field
from nnkit.graph.dtypes import FLOAT64
from nnkit.visitors.copy import copy
from nnkit.visitors.visitor import Visitor

T = TypeVar("T")


class Average(Visitor):
    _snapshots_others = True

    def visit_tensor(self, name: str, tensor: Field, *others: Field) -> Tensor | None:
        if not tensor.averages:
            return None
        fields = [tensor, *others]
        total = sum(field.current(name).to(FLOAT64, tensor.device) for field in fields)
        return tensor._fit(total / len(fields), f"the mean of {name!r}")


def average(*trees: T) -> T:
    """A new tree like the first, whose floating fields are the mean of all, summed in float64.

    Integers, sparse batches, scalars and buffers that are not saved are the first tree's.
    """
    if not trees or any(tree is None for tree in trees):
        raise ArgumentError("expected one or more models to average, as in average(a, b)")
    return Average().apply(copy(trees[0]), *trees[1:])
