"""Runs a language model token by token, on key-value caches that grow by doubling, and samples."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Generator
from contextlib import suppress
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

import nnkit as nn
from nnkit.core.dispatch import read
from nnkit.core.modes import modes
from nnkit.core.views import copied
from nnkit.errors import ArgumentError, PrecisionError
from nnkit.functional.arguments import require_counts
from nnkit.graph.dtypes import promote
from nnkit.graph.primitives import Shape
from nnkit.graph.schedule.memory import round_up
from nnkit.graph.sizes import equate

if TYPE_CHECKING:
    from nnkit.models.language import LanguageModel


LEAST_CAPACITY = 256
_STRETCH = 32  # a step attends over whole stretches of keys, so that most need no new binding
# On a CPU a prompt goes in chunks, so that its activations take little memory.
_CHUNK_ELEMENTS, _SHORTEST_CHUNK = 1 << 17, 128
_MOST_KEPT = 8


class _Resizable(nn.Buffer):
    """A trace takes its sizes as symbols, and so serves every batch size and capacity."""

    __slots__ = ()
    is_resizable = True

    @property
    def shape(self) -> Shape:
        shape: Shape = (self._data if modes.trace is None else read(self)).shape
        return shape

    def resize(self, shape: Shape, kept: int) -> None:
        """It keeps the first `kept` tokens."""
        if kept:
            spare = shape[2] - kept
            self._data = self[:, :, :kept].pad([(0, 0), (0, 0), (0, spare), (0, 0)])._data
        elif shape != self.shape:
            self._data = copied(nn.zeros(shape, self.dtype, self.device))._data


def _next_logits(
    model: LanguageModel[Any], caches: list[nn.KVCache], ids: Any, positions: Any, visible: Any
) -> nn.Tensor:
    equate(*(x.shape for cache in caches for x in (cache.keys, cache.values)))
    logits: nn.Tensor = model.lm_head(model.hidden_states(ids, positions, visible, caches)[:, -1])
    return logits if logits.dtype.itemsize > 2 else logits.to("float32")


class Decoder:
    """A cache for each layer, and the compiled step that fills them.

    The step is traced once for prompts and once for single tokens.
    """

    def __init__(self, model: LanguageModel[Any]) -> None:
        layers, self._heads, self._width = model.cache_shape
        self.key, self.capacity, self._longest = _key(model), 0, model.max_length
        # Keys have the widest dtype that their model computes in.
        weights = [x for _, x in nn.walk(model, of=nn.Parameter) if not x.full_precision]
        dtype = reduce(promote, {x.dtype for x in weights if x.is_floating})
        self.caches = [nn.KVCache(1, self._heads, 1, self._width) for _ in range(layers)]
        for cache in self.caches:
            cache.keys, cache.values = (
                _Resizable(cache.keys.shape, nn.init.zeros, persistent=False) for _ in range(2)
            )
            cache.to(dtype, model.embedding.weight.device).build(0)
        self.step = nn.compile(_next_logits)

    def make_room(self, batch_size: int, length: int, kept: int, most: int) -> None:
        """For more than `length` tokens, of `most` in the end. The first `kept` are there."""
        doubled = max(LEAST_CAPACITY, 1 << length.bit_length())
        self.capacity = min(doubled, round_up(most, _STRETCH), self._longest)
        for cache in self.caches:
            for buffer in (cache.keys, cache.values):
                assert isinstance(buffer, _Resizable)
                buffer.resize((batch_size, self._heads, self.capacity, self._width), kept)
            cache.length.assign(kept)


def _key(model: LanguageModel[Any]) -> tuple[object, ...]:
    weight = model.embedding.weight
    return model.cache_shape, model.max_length, weight.dtype, weight.device


class Decoders:
    """The idle decoders of one model. A generation takes one out, so that several can run at once,
    and puts it back, so that the next needs no trace. A copy of the model starts with none."""

    def __init__(self) -> None:
        self.idle: deque[Decoder] = deque(maxlen=_MOST_KEPT)

    def take(self, model: LanguageModel[Any]) -> Decoder:
        with suppress(IndexError):  # there is none, or another thread was first
            while (decoder := self.idle.pop()).key != _key(model):
                pass
            return decoder
        return Decoder(model)

    def __reduce__(self) -> tuple[object, ...]:
        return Decoders, ()


def decode(
    model: LanguageModel[Any], prompt: NDArray[Any], is_real: NDArray[Any], count: int
) -> Generator[nn.Tensor, NDArray[Any], None]:
    """Yields the logits `(batch, vocabulary)` of `count` next tokens, and is sent those chosen."""
    (batch_size, length), decoders = prompt.shape, model.decoders
    positions = np.maximum(is_real.cumsum(axis=1) - 1, 0)
    decoder = decoders.take(model)
    try:
        decoder.make_room(batch_size, length, 0, most := length + count)
        table = model.embedding.weight
        longest = max(_CHUNK_ELEMENTS // table.shape[1], _SHORTEST_CHUNK)
        chunks = -(-length // longest) if table.device == "cpu" else 1
        *first, (ids, positions) = zip(
            *(np.array_split(x, chunks, axis=1) for x in (prompt.astype(np.int64), positions)),
            strict=True,
        )
        seen = 0
        for chunk, places in first:
            seen += chunk.shape[1]
            decoder.step(model, decoder.caches, chunk, places, is_real[:, :seen])
        while True:
            if ids.shape[1] == 1:
                seen = min(round_up(length, _STRETCH), decoder.capacity)
                if seen > is_real.shape[1]:
                    is_real = np.pad(is_real, [(0, 0), (0, seen - is_real.shape[1])])
                is_real[:, length - 1] = True
            ids = (yield decoder.step(model, decoder.caches, ids, positions, is_real))[:, None]
            if length == decoder.capacity:
                decoder.make_room(batch_size, length, length, most)
            length, positions = length + 1, positions[:, -1:] + 1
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
