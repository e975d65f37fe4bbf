"""What the transformers have in common."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeAlias

import nnkit as nn
from nnkit import functional as F
from nnkit.core.dispatch import check
from nnkit.errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError
from nnkit.functional.multihead import join_heads

Data: TypeAlias = Any  # a tensor, an array or nested lists
Activation: TypeAlias = Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu", "swish"]
ACTIVATIONS: dict[Activation, Callable[[], Any]] = {
    "gelu": nn.GELU,
    "gelu_new": partial(nn.GELU, "tanh"),
    "gelu_pytorch_tanh": partial(nn.GELU, "tanh"),
    "relu": nn.ReLU,
    "silu": nn.SiLU,
    "swish": nn.SiLU,
}


class Attend(nn.Module):
    """Attention on heads of `(batch, heads, length, head_dim)`, which it joins again.

    `visible` is `(batch, keys)`, and True at the keys that are no padding. With a cache, the keys
    are its first `keys` places.
    """

    def __init__(self, dropout: float, is_causal: bool) -> None:
        self.dropout, self.is_causal = dropout, is_causal
        self.stream = nn.RandomStream()

    def forward(
        self,
        q: nn.Tensor,
        k: nn.Tensor,
        v: nn.Tensor,
        visible: nn.Tensor | None,
        cache: nn.KVCache | None = None,
    ) -> nn.Tensor:
        if cache is not None:
            assert visible is not None
            k, v = (stored[:, :, : visible.shape[1]] for stored in cache.append(k, v)[:2])
        y = F.scaled_dot_product_attention(
            q,
            k,
            v,
            None if visible is None else visible[:, None, None],
            self.dropout if self.training else 0.0,
            self.is_causal,
            enable_gqa=q.shape[1] != k.shape[1],
            stream=self.stream,
        )
        return join_heads(y)


def start_normally(model: nn.Module, std: float) -> None:
    """Gives linear layers and embeddings the usual reset rules of a transformer."""
    for _, layer in nn.walk(model, of=nn.Module):
        if isinstance(layer, nn.Linear | nn.Embedding):
            layer.weight = nn.Parameter(layer.weight.shape, nn.init.Normal(std))
        if isinstance(layer, nn.Linear) and layer.bias is not None:
            layer.bias = nn.Parameter(layer.bias.shape, nn.init.zeros)


def token_ids(given: Data, longest: int, device: str) -> nn.Tensor:
    ids = nn.tensor(given, device=device)
    if ids.ndim != 2 or not ids.size:
        raise ShapeError(
            f"expected token ids of shape (batch, length), neither 0, got shape {ids.shape}; "
            "pass one sequence as [ids]"
        )
    if ids.dtype.kind not in "iu":
        raise DTypeError(f"expected integer token ids, got {ids.dtype}")
    if ids.shape[1] > longest:
        raise OutOfRangeError(f"expected at most {longest} tokens, got {ids.shape[1]}; truncate")
    return ids


def per_token(name: str, given: Data, ids: nn.Tensor) -> nn.Tensor:
    values = nn.tensor(given, device=ids.device)
    if values.shape != ids.shape:
        raise ShapeError(f"expected {name} of the ids' shape {ids.shape}, got {values.shape}")
    return values


def visible_tokens(attention_mask: Data | None, ids: nn.Tensor) -> nn.Tensor | None:
    if attention_mask is None:
        return None
    mask = per_token("attention_mask", attention_mask, ids)
    if mask.is_floating:  # with no padding, an additive mask is all zeros
        check((mask >= 0).all() & (mask > 0).any(), _additive_mask)
    elif mask.dtype.kind == "i":
        check((mask >= 0).all(), _additive_mask)
    return mask > 0


def _additive_mask() -> ArgumentError:
    return ArgumentError(
        "expected attention_mask to be 1 at tokens and 0 at padding, but it has negative values or "
        "only zeros; for a mask that is added to scores, pass mask == 0"
    )
