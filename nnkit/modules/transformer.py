"""Transformer layers and their stacks. Shapes and masks are those of `MultiheadAttention`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

from nnkit.autograd.streams import RandomStream
from nnkit.autograd.tensor import Tensor
from nnkit.core.promotion import TensorLike
from nnkit.errors import ArgumentError, DTypeError
from nnkit.functional import gelu, relu
from nnkit.functional.arguments import require_choice, require_counts
from nnkit.modules.attention import MultiheadAttention
from nnkit.modules.dropout import Dropout
from nnkit.modules.kv_cache import KVCache, rewound_on_error
from nnkit.modules.linear import Linear
from nnkit.modules.module import Module
from nnkit.modules.normalization import LayerNorm
from nnkit.visitors.visitor import Visitor

Step = Callable[[Any], Tensor]
Mask = TensorLike | None

_ACTIVATIONS: dict[str, Step] = {"relu": relu, "gelu": gelu}


class _Layer(Module):
    _decodes: ClassVar[bool]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Step = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
    ) -> None:
        if not callable(activation):
            require_choice("activation", activation, _ACTIVATIONS)
            activation = _ACTIVATIONS[activation]
        attention = partial(
            MultiheadAttention, d_model, nhead, dropout, bias, batch_first=batch_first
        )
        norm = partial(LayerNorm, d_model, layer_norm_eps, bias=bias)
        self.self_attn = attention()
        if self._decodes:
            self.multihead_attn = attention()
        self.linear1 = Linear(d_model, dim_feedforward, bias)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias)
        self.norm1, self.dropout1 = norm(), Dropout(dropout)
        self.norm2, self.dropout2 = norm(), Dropout(dropout)
        if self._decodes:
            self.norm3, self.dropout3 = norm(), Dropout(dropout)
        self.activation, self.norm_first = activation, norm_first

    def _residual(self, x: TensorLike, body: Step, norm: Step, dropout: Step) -> Tensor:
        if self.norm_first:
            return dropout(body(norm(x))) + x
        return norm(dropout(body(x)) + x)

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))


def _attending(
    attention: MultiheadAttention,
    memory: TensorLike | None,
    mask: Mask,
    padding: Mask,
    is_causal: bool,
    cache: KVCache | None = None,
) -> Step:
    """Attention to `memory` or, without one, to the input itself."""

    def attend(x: Tensor) -> Tensor:
        source = x if memory is None else memory
        y, _ = attention(x, source, source, padding, False, mask, is_causal=is_causal, cache=cache)
        return y

    return attend


class TransformerEncoderLayer(_Layer):
    """Self-attention, then a feed-forward block. Each is added to its input, with a `LayerNorm`
    after the sum or, with `norm_first`, before the block."""

    _decodes = False

    def forward(
        self,
        src: TensorLike,
        src_mask: Mask = None,
        src_key_padding_mask: Mask = None,
        is_causal: bool = False,
        *,
        cache: KVCache | None = None,
    ) -> Tensor:
        attend = _attending(self.self_attn, None, src_mask, src_key_padding_mask, is_causal, cache)
        with rewound_on_error([cache]):
            x = self._residual(src, attend, self.norm1, self.dropout1)
            return self._residual(x, self._feed_forward, self.norm2, self.dropout2)


class TransformerDecoderLayer(_Layer):
    """`TransformerEncoderLayer`, with attention to `memory` between its two blocks.

    A `cache` serves the self-attention.
    """

    _decodes = True

    def forward(
        self,
        tgt: TensorLike,
        memory: TensorLike,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
        *,
        cache: KVCache | None = None,
    ) -> Tensor:
        if memory is None:
            raise DTypeError("expected a memory; without one, use TransformerEncoderLayer")
        own = _attending(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal, cache)
        other = _attending(
            self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal
        )
        with rewound_on_error([cache]):
            x = self._residual(tgt, own, self.norm1, self.dropout1)
            x = self._residual(x, other, self.norm2, self.dropout2)
            return self._residual(x, self._feed_forward, self.norm3, self.dropout3)


class _Unseeded(Visitor):
    """Copies that kept the streams of a built layer would all drop the same elements."""

    def visit_stream(self, name: str, stream: RandomStream, *others: Any, **_: Any) -> Tensor:
        return stream.placeholder()


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        require_counts(num_layers=num_layers)
        self.layers: list[Any] = [_Unseeded().map(layer) for _ in range(num_layers)]
        self.norm: Any = norm

    def _through(
        self, x: Any, caches: Sequence[KVCache] | None, *args: Any, **kwargs: Any
    ) -> Tensor:
        if caches is not None and (
            isinstance(caches, KVCache) or not len(set(caches)) == len(caches) == len(self.layers)
        ):
            raise ArgumentError(f"expected a list of {len(self.layers)} KVCaches, one per layer")
        with rewound_on_error(caches or ()):
            for n, layer in enumerate(self.layers):
                x = layer(x, *args, **kwargs, **({} if caches is None else {"cache": caches[n]}))
            y: Tensor = x if self.norm is None else self.norm(x)
            return y


class TransformerEncoder(_Stack):
    """Copies of `encoder_layer` in a row, then `norm`. Each copy of an empty layer draws its own
    weights. The last two arguments choose code paths in PyTorch, and do nothing here."""

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self,
        src: TensorLike,
        mask: Mask = None,
        src_key_padding_mask: Mask = None,
        is_causal: bool | None = None,
        *,
        caches: Sequence[KVCache] | None = None,
    ) -> Tensor:
        return self._through(
            src,
            caches,
            src_mask=mask,
            src_key_padding_mask=src_key_padding_mask,
            is_causal=bool(is_causal),
        )


class TransformerDecoder(_Stack):
    """Copies of `decoder_layer` in a row, then `norm`. Each copy of an empty layer draws its own
    weights."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: TensorLike,
        memory: TensorLike,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
        *,
        caches: Sequence[KVCache] | None = None,
    ) -> Tensor:
        return self._through(
            tgt,
            caches,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=bool(tgt_is_causal),
            memory_is_causal=memory_is_causal,
        )
