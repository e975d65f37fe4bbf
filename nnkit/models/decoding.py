"""Runs a language model token by token, on key-value caches that grow by doubling, and samples."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Generator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

import nnkit as nn
from nnkit.errors import ArgumentError, PrecisionError
from nnkit.functional.arguments import require_counts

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


class Sampler:
    """Chooses the next tokens from their logits, on the host, so that no setting causes a trace."""

    def __init__(
        self,
        temperature: float,
        top_k: int | None,
        top_p: float,
        seed: int | None,
        repetition_penalty: float = 1.0,
    ) -> None:
        if not 0 <= temperature < math.inf:
            raise ArgumentError(f"expected a finite temperature from 0, got {temperature}")
        if not 0 < top_p <= 1:
            raise ArgumentError(f"expected top_p above 0 and up to 1, got {top_p}")
        if not (
            isinstance(repetition_penalty, int | float | np.number)
            and 0 < repetition_penalty < math.inf
        ):
            raise ArgumentError(
                f"expected a repetition_penalty above 0, got {repetition_penalty!r}"
            )
        require_counts(top_k=1 if top_k is None else top_k)
        require_counts(0, seed=0 if seed is None else seed)
        self.temperature, self.top_k, self.top_p = temperature, top_k, top_p
        self.repetition_penalty = repetition_penalty
        if temperature:
            self._rng = np.random.default_rng(
                int(nn.random.integers(2**48)) if seed is None else seed
            )

    def __call__(self, logits: NDArray[Any]) -> NDArray[np.int64]:
        """One token for each row of `(batch, vocabulary)`."""
        if not np.isfinite(logits.max(axis=1)).all():
            raise PrecisionError(
                "the model's logits are NaN or infinite; if it is float16, use a wider dtype"
            )
        if not self.temperature:
            return np.asarray(logits.argmax(axis=1), np.int64)
        return np.array([self._draw(row) for row in logits], np.int64)

    def penalized(self, logits: NDArray[Any], seen: NDArray[np.bool_]) -> NDArray[Any]:
        """A penalty above 1 lowers the logits of the tokens that were seen, whatever their sign."""
        logits, repeats, penalty = logits.copy(), logits[seen], self.repetition_penalty
        logits[seen] = np.where(repeats < 0, repeats * penalty, repeats / penalty)
        return logits

    def candidates(self, logits: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The tokens that top-k and then top-p leave, and their relative probabilities.

        Of equal logits, the lower token counts as the likelier, as it does for greedy decoding.
        """
        tokens = np.arange(len(logits))
        if self.top_k is not None and self.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
            tokens = tokens[np.argsort(-logits[tokens], kind="stable")[: self.top_k]]
        with np.errstate(over="ignore"):  # a tiny temperature rightly gives -inf
            weights = np.exp((logits[tokens].astype(np.float64) - logits.max()) / self.temperature)
        if self.top_p == 1:
            return tokens, weights
        # Tokens below this weight hold less than 1 - top_p together, so they need no sorting.
        total = weights.sum()
        likely = np.flatnonzero(weights >= (1 - self.top_p) * total / len(weights))
        order = likely[np.argsort(-logits[tokens[likely]], kind="stable")]
        kept = order[: np.searchsorted(weights[order].cumsum(), self.top_p * total) + 1]
        return tokens[kept], weights[kept]

    def _draw(self, logits: NDArray[Any]) -> int:
        tokens, weights = self.candidates(logits)
        bounds = weights.cumsum()
        return int(tokens[np.searchsorted(bounds, (1 - self._rng.random()) * bounds[-1])])
