"""Stores a tree's linear weights and embedding tables as integers, and turns them back."""

from collections.abc import Mapping
from typing import TypeVar

from nnkit.autograd.tensor import Tensor
from nnkit.core.schemes import Group, Scheme, scheme_for, scheme_named
from nnkit.errors import ArgumentError, DTypeError
from nnkit.fields.quantized import in_scheme, retyped
from nnkit.fields.stateful import Stateful
from nnkit.fields.tensors import Field
from nnkit.graph.dtypes import DType, DTypeLike, as_dtype, is_floating
from nnkit.visitors.copy import copy as copied
from nnkit.visitors.members import Tree, members
from nnkit.visitors.names import Patterns, selected
from nnkit.visitors.visitor import Visitor

T = TypeVar("T")


class Quantize(Visitor):
    _keeps_schemes = False

    def __init__(self, schemes: Mapping[str, Scheme]) -> None:
        self.schemes = schemes

    def visit_tensor(self, name: str, tensor: Field) -> Tensor | None:
        return in_scheme(tensor, self.schemes[name], repr(name)) if name in self.schemes else None


class Dequantize(Visitor):
    _keeps_schemes = False

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype

    def visit_tensor(self, name: str, tensor: Field) -> Tensor | None:
        if not tensor.scheme:
            return None
        if tensor.is_empty:
            return in_scheme(tensor.placeholder(self.dtype), None, name)
        return Tensor.wrap(retyped(tensor._data, self.dtype, repr(name))).detach()


def quantize(
    tree: T, dtype: str, *, keep: Patterns = (), copy: bool = False, group: Group = None
) -> T:
    """Stores the weights of linear layers, attention and embeddings as "int8" or "int4".

    They keep their shape and dtype, read as the values that they stand for, and are frozen. Empty
    ones are quantized as they are built or loaded. `group` columns share a scale: a multiple of
    32, or "row". Under "int4", embedding tables and attention's `v_proj` get int8. Fields that
    match `keep` are left alone. Raises `PrecisionError`, and changes nothing, for a value that is
    not finite.
    """
    if not (schemes := chosen_schemes(tree, dtype, group, keep)):
        raise ArgumentError(
            "no weight is left to quantize: expected a Linear, Embedding, EmbeddingBag or "
            "MultiheadAttention that `keep` does not match"
        )
    return Quantize(schemes).apply(copied(tree) if copy else tree)


def dequantize(tree: T, dtype: DTypeLike = "float32") -> T:
    """Turns the quantized fields into floats, which train unless they were frozen otherwise."""
    if not is_floating(wanted := as_dtype(dtype)):
        raise DTypeError(f"expected to dequantize to a floating dtype, got {wanted}")
    return Dequantize(wanted).apply(tree)


def chosen_schemes(tree: Tree, dtype: str, group: Group, keep: Patterns) -> dict[str, Scheme]:
    """For each field that its layer offers: in `_matrices`, or in `_tables` if it looks rows up."""
    everything, asked = members(tree), scheme_named(dtype, group)
    layers, kept = [x for x, _ in everything if isinstance(x, Stateful)], selected(everything, keep)
    matrices, tables = (
        {id(vars(x).get(key)) for x in layers for key in getattr(type(x), kind, ())}
        for kind in ("_matrices", "_tables")
    )
    rewritten = {id(vars(x).get("weight")) for x in layers if vars(x).get("max_norm") is not None}
    offered = (matrices | tables) - rewritten
    return {
        names[0]: scheme_for(asked, names, id(x) in tables)
        for x, names in everything
        if id(x) in offered and names[0] not in kept and _is_matrix(x) and not x.full_precision
    }


def _is_matrix(x: object) -> bool:
    return isinstance(x, Field) and x.is_floating and x.ndim == 2 and x.size > 0
