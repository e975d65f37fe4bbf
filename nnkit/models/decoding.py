"""Runs a language model token by token, on key-value caches that grow by doubling."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

import nnkit as nn

if TYPE_CHECKING:
    from nnkit.models.language import LanguageModel

# A step attends over the whole capacity, and each capacity costs a trace.
LEAST_CAPACITY = 256
_MOST_KEPT = 8


def _next_logits(
    model: LanguageModel[Any], caches: list[nn.KVCache], ids: Any, positions: Any, visible: Any
) -> nn.Tensor:
    logits: nn.Tensor = model.lm_head(model.hidden_states(ids, positions, visible, caches)[:, -1])
    return logits if logits.dtype.itemsize > 2 else logits.to("float32")


class Decoder:
    """A cache for each layer, and the compiled step that fills them."""

    def __init__(self, model: LanguageModel[Any], batch_size: int, capacity: int) -> None:
        layers, heads, head_dim = model.cache_shape
        self.key, self.capacity = _key(model, batch_size, capacity), capacity
        self.caches = [nn.KVCache(batch_size, heads, capacity, head_dim) for _ in range(layers)]
        self.step = nn.compile(_next_logits)

    def continue_from(self, other: Decoder) -> None:
        for cache, full in zip(self.caches, other.caches, strict=True):
            cache.append(full.keys, full.values)


def _key(model: LanguageModel[Any], batch_size: int, capacity: int) -> tuple[object, ...]:
    weight = model.embedding.weight
    return batch_size, capacity, model.cache_shape, weight.dtype, weight.device


class Decoders:
    """The idle decoders of one model. A generation takes one out, so that several can run at once,
    and puts it back, so that the next needs no trace. A copy of the model starts with none."""

    def __init__(self) -> None:
        self.idle: deque[Decoder] = deque(maxlen=_MOST_KEPT)

    def take(self, model: LanguageModel[Any], batch_size: int, length: int) -> Decoder:
        capacity = max(LEAST_CAPACITY, 1 << length.bit_length())
        capacity = min(capacity, model.max_length)
        for decoder in list(self.idle):
            if decoder.key == _key(model, batch_size, capacity):
                with suppress(ValueError):  # another thread was first
                    self.idle.remove(decoder)
                    for cache in decoder.caches:
                        cache.clear()
                    return decoder
        return Decoder(model, batch_size, capacity)

    def __reduce__(self) -> tuple[object, ...]:
        return Decoders, ()


def decode(
    model: LanguageModel[Any], prompt: NDArray[Any], is_real: NDArray[Any]
) -> Generator[nn.Tensor, NDArray[Any], None]:
    """Yields the logits `(batch, vocabulary)` of the next tokens, and is sent those chosen."""
    (batch_size, length), decoders = prompt.shape, model.decoders
    positions = np.maximum(is_real.cumsum(axis=1) - 1, 0)
    decoder = decoders.take(model, batch_size, length)
    try:
        # Uncompiled, each op is still a kernel, and a prompt of a new length costs no trace.
        tokens = yield _next_logits(model, decoder.caches, prompt, positions, is_real)
        while True:
            if length == decoder.capacity:
                full, decoder = decoder, decoders.take(model, batch_size, length)
                decoder.continue_from(full)
                decoders.idle.append(full)
            if is_real.shape[1] < decoder.capacity:
                is_real = np.pad(is_real, [(0, 0), (0, decoder.capacity - is_real.shape[1])])
            is_real[:, length] = True
            length, positions = length + 1, positions[:, -1:] + 1
            tokens = yield decoder.step(model, decoder.caches, tokens[:, None], positions, is_real)
    finally:
        decoders.idle.append(decoder)
