"""Multi-head attention."""

from typing import Any

from nnkit.autograd.streams import RandomStream
from nnkit.autograd.tensor import Tensor
from nnkit.core.promotion import TensorLike, as_tensor
from nnkit.errors import ShapeError
from nnkit.fields import init
from nnkit.fields.tensors import Parameter
from nnkit.functional import dropout, linear, pad, scaled_dot_product_attention
from nnkit.functional.arguments import require_multiple, require_probability
from nnkit.functional.multihead import (
    attention_weights,
    both,
    causal_mask,
    from_hiding,
    join_heads,
    split_heads,
)
from nnkit.graph.primitives import Shape
from nnkit.modules.kv_cache import KVCache
from nnkit.modules.linear import Linear
from nnkit.modules.module import Module
from nnkit.ops.creation import zeros
from nnkit.ops.joining import concatenate
from nnkit.ops.quantization import split_rows


class MultiheadAttention(Module):
    """Projects queries, keys and values, attends in each head, and projects the joined heads.

    Inputs are `(length, batch, features)`, or `(batch, length, features)` with `batch_first`, or
    one sequence `(length, features)`.
    """

    _matrices = "in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
    ) -> None:
        require_multiple("embed_dim", embed_dim, "num_heads", num_heads)
        require_probability("dropout", dropout)
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        widths = [embed_dim if width is None else width for width in (embed_dim, kdim, vdim)]
        packed, reset = set(widths) == {embed_dim}, init.XavierUniform()
        self.in_proj_weight = Parameter((3 * embed_dim, embed_dim), reset) if packed else None
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
            None if packed else Parameter((embed_dim, width), reset) for width in widths
        )
        self.in_proj_bias = Parameter((3 * embed_dim,), init.zeros) if bias else None
        self.bias_k, self.bias_v = (
            Parameter((1, 1, embed_dim), init.XavierNormal()) if add_bias_kv else None for _ in "kv"
        )
        self.out_proj = Linear(embed_dim, embed_dim, bias=False)
        self.out_proj.bias = Parameter((embed_dim,), init.zeros) if bias else None
        self.stream = RandomStream()

    def forward(
        self,
        query: TensorLike,
        key: TensorLike,
        value: TensorLike,
        key_padding_mask: TensorLike | None = None,
        need_weights: bool = True,
        attn_mask: TensorLike | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
        *,
        cache: KVCache | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The output and, if `need_weights`, which is slower, the weights `(batch, queries, keys)`.

        `key_padding_mask` is `(batch, keys)`, and `attn_mask` is `(queries, keys)` or `(batch *
        heads, queries, keys)`. In both, True hides a key and a float adds to its score. `is_causal`
        hides later keys too. With a `cache`, the new keys and values join those that it holds, and
        `keys` is its capacity.
        """
        q, k, v = self._projected(query, key, value)
        batched = q.ndim == 3
        q, k, v = (split_heads(self._batch_first(x), self.head_dim) for x in (q, k, v))
        if k.shape != v.shape or q.shape[0] != k.shape[0]:
            raise ShapeError(
                "expected one batch size, and as many keys as values; got (batch, length) of "
                f"{q.shape[::2]}, {k.shape[::2]} and {v.shape[::2]} with "
                f"batch_first={self.batch_first}"
            )
        keys = k.shape[2] if cache is None else cache.capacity
        mask = self._mask(q, keys, key_padding_mask, attn_mask, batched)
        if cache is not None:
            k, v, _ = cache.append(k, v)
            mask, is_causal = both(mask, cache.mask(q.shape[2], is_causal)), False
        if is_causal and (need_weights or self.add_zero_attn or self.bias_k is not None):
            mask, is_causal = both(mask, causal_mask(q, k)), False
        k, v = self._extended(k, self.bias_k), self._extended(v, self.bias_v)
        if mask is not None and k.shape[2] > keys:
            mask = pad(mask, (0, k.shape[2] - keys), value=not mask.is_floating)

        p, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            weights = dropout(attention_weights(q, k, mask), p, stream=self.stream)
            y = join_heads(weights @ v)
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights[0]
        else:
            y = scaled_dot_product_attention(q, k, v, mask, p, is_causal, stream=self.stream)
            y = join_heads(y)
        return self.out_proj(self._batch_first(y) if batched else y[0]), weights

    def _projected(self, query: TensorLike, key: TensorLike, value: TensorLike) -> list[Tensor]:
        packed, bias = self.in_proj_weight, self.in_proj_bias
        if packed is not None and query is key is value:
            results = linear(query, packed, bias).split(sections=3, axis=-1)
        else:
            own = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
            weights: Any = own if packed is None else split_rows(packed, 3)
            biases = [None] * 3 if bias is None else bias.split(sections=3)
            results = list(map(linear, (query, key, value), weights, biases))
        if {x.ndim for x in results} not in ({2}, {3}):
            shapes = ", ".join(str(as_tensor(x).shape) for x in (query, key, value))
            raise ShapeError(f"expected three inputs with 3 axes each, or 2 each; got {shapes}")
        return results

    def _batch_first(self, x: Tensor) -> Tensor:
        """Puts the batch axis first, or adds one. For a batch, a second call undoes it."""
        return x[None] if x.ndim == 2 else x if self.batch_first else x.swapaxes(0, 1)

    def _mask(
        self,
        q: Tensor,
        keys: int,
        padding: TensorLike | None,
        pairs: TensorLike | None,
        batched: bool,
    ) -> Tensor | None:
        batch, heads, queries, _ = q.shape
        mask = None
        shapes: list[tuple[Shape, Shape]]
        if padding is not None:
            shapes = [((batch, keys) if batched else (keys,), (batch, 1, 1, keys))]
            mask = from_hiding("key_padding_mask", padding, q, shapes)
        if pairs is not None:
            shapes = [
                ((queries, keys), (1, 1, queries, keys)),
                ((batch * heads, queries, keys), (batch, heads, queries, keys)),
            ]
            mask = both(mask, from_hiding("attn_mask", pairs, q, shapes))
        return mask

    def _extended(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Keys or values, then the learned one and the zero one that every query sees."""
        one = (*x.shape[:2], 1, self.head_dim)
        extra = [] if bias is None else [split_heads(bias, self.head_dim).broadcast_to(one)]
        extra += [zeros(one, x.dtype, x.device)] if self.add_zero_attn else []
        return concatenate([x, *extra], 2) if extra else x
