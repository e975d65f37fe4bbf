"""The parts of multi-head attention around `scaled_dot_product_attention`: heads and masks.

Masks here are in that function's terms: True lets a query look, and a float adds to its score.
"""

import math

from nnkit.autograd.tensor import Tensor
from nnkit.core.composite import composite
from nnkit.core.conversion import cast, widen
from nnkit.core.promotion import TensorLike, as_tensor
from nnkit.errors import DTypeError, ShapeError
from nnkit.functional.activations import softmax
from nnkit.graph.dtypes import BOOL
from nnkit.graph.primitives import Shape
from nnkit.ops.creation import ones
from nnkit.ops.logic import where


def split_heads(x: Tensor, head_dim: int) -> Tensor:
    """`(batch, length, heads * head_dim)` as `(batch, heads, length, head_dim)`."""
    return x.reshape(*x.shape[:2], x.shape[2] // head_dim, head_dim).swapaxes(1, 2)


def join_heads(x: Tensor) -> Tensor:
    return x.swapaxes(1, 2).flatten(2)


def from_hiding(
    name: str, mask: TensorLike, like: Tensor, shapes: list[tuple[Shape, Shape]]
) -> Tensor:
    """Reads a layer's mask, in which True hides. `shapes` pairs each allowed one with a new one."""
    mask = as_tensor(mask, like=widen(like))  # -1e9 does not fit 16 bits
    fitting = [new for old, new in shapes if len(old) == mask.ndim and old == mask.shape]
    if not fitting:
        allowed = " or ".join(str(old) for old, _ in shapes)
        raise ShapeError(f"expected {name} of shape {allowed}, got {mask.shape}")
    if mask.dtype != BOOL and not mask.is_floating:
        raise DTypeError(
            f"expected {name} to be bool, with True for what is hidden, or floating; got "
            f"{mask.dtype}; if 1 marks a real token, pass mask == 0"
        )
    return (mask if mask.is_floating else ~mask).reshape(fitting[0])


def both(first: Tensor | None, second: Tensor) -> Tensor:
    """The mask that hides what either hides."""
    if first is None:
        return second
    if first.is_floating == second.is_floating:
        return first + second if first.is_floating else first & second
    visible, added = (second, first) if first.is_floating else (first, second)
    return where(visible, added, -math.inf)


def causal_mask(query: Tensor, key: Tensor) -> Tensor:
    rows, columns = query.shape[-2], key.shape[-2]
    return ones((rows, columns), BOOL, query.device).tril(columns - rows)


@composite
def attention_weights(query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor:
    """Each query's share for each key. A query with every key hidden has zeros."""
    scores = (widen(query) * query.shape[-1] ** -0.5) @ widen(key).mT
    if mask is None:
        return cast(softmax(scores), query.dtype)
    visible = mask != -math.inf if mask.is_floating else mask
    scores = where(visible, scores + mask if mask.is_floating else scores, -math.inf)
    sees = visible.any(-1, keepdims=True)
    return cast(where(sees, softmax(where(sees, scores, 0)), 0), query.dtype)
