"""Counts a tree's parameters."""

from nnkit.fields.tensors import Parameter
from nnkit.visitors.members import Tree
from nnkit.visitors.walk import walk


def num_parameters(tree: Tree, trainable: bool = False) -> int:
    """The number of values in all parameters, or in those not frozen. Needs no `build`."""
    parameters = [parameter for _, parameter in walk(tree, of=Parameter)]
    return sum(parameter.size for parameter in parameters if not (trainable and parameter.frozen))
