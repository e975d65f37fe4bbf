"""Averages trees."""

from typing import TypeVar

from nnkit.autograd.tensor import Tensor
from nnkit.checkpoint.blocks import from_device
from nnkit.checkpoint.comparing import are_equal, dtype_of_mean, weighted_mean
from nnkit.errors import ArgumentError, StructureError
from nnkit.fields.sparse import SparseBuffer
from nnkit.fields.tensors import Field
from nnkit.graph.dtypes import FLOAT64
from nnkit.visitors.copy import copy
from nnkit.visitors.members import Tree
from nnkit.visitors.visitor import Visitor
from nnkit.visitors.walk import walk

T = TypeVar("T")


class Average(Visitor):
    _snapshots_others = True

    def __init__(self, tree: Tree) -> None:
        self.sparse = {id(x) for _, buffer in walk(tree, of=SparseBuffer) for _, x in walk(buffer)}

    def visit_tensor(self, name: str, tensor: Field, *others: Field) -> Tensor | None:
        if not tensor.persistent or id(tensor) in self.sparse:
            return None
        if tensor.is_floating and not tensor.averages:
            return None
        values = [field.current(name) for field in (tensor, *others)]
        versions = [from_device(x._data, name) for x in values]
        if tensor.scheme and all(are_equal(versions[0], x) for x in versions):
            return None  # quantizing it again could change it
        if (dtype := dtype_of_mean(name, versions, StructureError)) is None:
            return None
        wide = (value.to(FLOAT64, tensor.device) for value in values)
        mean: Tensor = weighted_mean(wide, [1] * len(values))
        return mean.to(dtype)


def average(*trees: T) -> T:
    """A new tree like the first, with the mean of each floating field in the widest of its dtypes.

    Scalars, random state, counters of one element, sparse batches and buffers that are not saved
    are the first tree's. Raises `StructureError` if any other integers or bools differ.
    """
    if not trees or any(tree is None for tree in trees):
        raise ArgumentError("expected one or more models to average, as in average(a, b)")
    result = copy(trees[0])
    return Average(result).apply(result, *trees[1:])
