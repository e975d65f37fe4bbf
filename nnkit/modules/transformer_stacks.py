"""Stacks of transformer layers."""

from collections.abc import Sequence
from typing import Any

from nnkit.autograd.streams import RandomStream
from nnkit.autograd.tensor import Tensor
from nnkit.core.promotion import TensorLike
from nnkit.errors import ArgumentError
from nnkit.functional.arguments import require_counts
from nnkit.modules.kv_cache import KVCache, rewound_on_error
from nnkit.modules.module import Module
from nnkit.modules.transformer import Mask
from nnkit.visitors.visitor import Visitor


class _Unseeded(Visitor):
    """Copies that kept the streams of a built layer would all drop the same elements."""

    def visit_stream(self, name: str, stream: RandomStream, *others: Any, **_: Any) -> Tensor:
        return stream.placeholder()


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        require_counts(num_layers=num_layers)
        self.layers: list[Any] = [_Unseeded().map(layer) for _ in range(num_layers)]
        self.norm: Any = norm

    def _through(self, x: Any, caches: Sequence[KVCache] | None, *args: Any, **kwargs: Any) -> Any:
        if caches is not None and (
            isinstance(caches, KVCache) or not len(set(caches)) == len(caches) == len(self.layers)
        ):
            raise ArgumentError(f"expected a list of {len(self.layers)} KVCaches, one per layer")
        with rewound_on_error(caches or ()):
            for n, layer in enumerate(self.layers):
                x = layer(x, *args, **kwargs, **({} if caches is None else {"cache": caches[n]}))
            return x if self.norm is None else self.norm(x)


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
        y: Tensor = self._through(
            src,
            caches,
            src_mask=mask,
            src_key_padding_mask=src_key_padding_mask,
            is_causal=bool(is_causal),
        )
        return y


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
        y: Tensor = self._through(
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
        return y
