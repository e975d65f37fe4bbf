"""`LanguageModel`: logits and generation, for any stack of causal layers."""

import json
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

import nnkit as nn
from nnkit.checkpoint.files import PathLike
from nnkit.errors import ArgumentError, OutOfRangeError
from nnkit.functional.arguments import require_counts
from nnkit.models.config import Config
from nnkit.models.decoding import Decoders, decode
from nnkit.models.folders import read_json, write_text
from nnkit.models.parts import Data, start_normally, token_ids, visible_tokens
from nnkit.models.pretrained import Pretrained
from nnkit.models.sampling import Sampler

Caches = Sequence[nn.KVCache | None]


@dataclass(frozen=True, kw_only=True)
class LanguageConfig(Config):
    tie_word_embeddings: bool = False
    initializer_range: float = 0.02
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = None
    pad_token_id: int | None = None


C = TypeVar("C", bound=LanguageConfig)


class LanguageModel(Pretrained[C]):
    """A subclass declares its layers, calls `add_head`, and defines the rest."""

    max_length: int
    cache_shape: tuple[int, int, int]  # layers, heads of keys, head_dim

    @property
    @abstractmethod
    def embedding(self) -> nn.Embedding: ...

    @abstractmethod
    def hidden_states(
        self, ids: nn.Tensor, positions: nn.Tensor, visible: nn.Tensor | None, caches: Caches
    ) -> nn.Tensor: ...

    def add_head(self) -> None:
        words, width = self.embedding.weight.shape
        self.lm_head = nn.Linear(width, words, bias=False)
        start_normally(self, self.config.initializer_range)
        if self.config.tie_word_embeddings:
            self.lm_head.weight = self.embedding.weight
        self.decoders = Decoders()

    def current_config(self) -> C:
        is_tied = self.lm_head.weight is self.embedding.weight  # merging an adapter unties it
        return replace(self.config, tie_word_embeddings=is_tied)

    def save_pretrained(self, folder: PathLike, max_shard_size: int | str | None = None) -> None:
        path = Path(folder, "generation_config.json")  # an old one would override the config
        old = read_json(path) if path.exists() else None
        super().save_pretrained(folder, max_shard_size)
        if old is not None:
            write_text(path, json.dumps(old | {"eos_token_id": self.config.eos_token_id}, indent=2))

    def forward(self, ids: Data, attention_mask: Data | None = None) -> nn.Tensor:
        """Logits `(batch, length, vocabulary)` for token ids `(batch, length)`.

        `attention_mask` is 0 at padding, on either side, which takes up no position.
        """
        ids = token_ids(ids, self.max_length, self.embedding.weight.device)
        visible = visible_tokens(attention_mask, ids)
        if visible is None:
            positions = nn.arange(ids.shape[1], device=ids.device)
        else:
            positions = (visible.cumsum(axis=1) - 1).clip(0)
        caches = [None] * self.cache_shape[0]
        return self.lm_head(self.hidden_states(ids, positions, visible, caches))

    def generate(
        self, ids: Data, max_new_tokens: int, temperature: float = 0.0, **options: Any
    ) -> nn.Tensor:
        """The prompts `(batch, length)` with their continuations. `stream` gives the options."""
        columns = list(self.stream(ids, max_new_tokens, temperature, **options))
        whole = np.column_stack([nn.tensor(ids, "int64").numpy(), *columns])
        return nn.tensor(whole, device=self.embedding.weight.device)

    def stream(
        self,
        ids: Data,
        max_new_tokens: int,
        temperature: float = 0.0,
        *,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        attention_mask: Data | None = None,
        eos_token_id: int | Sequence[int] | None = None,
    ) -> Iterator[NDArray[np.int64]]:
        """Yields each step's new tokens, an array `(batch,)`, as in eval mode.

        A temperature of 0 takes the likeliest token. Any other draws from the `top_k` likeliest,
        and of those the fewest that hold `top_p` of the probability; `seed` defaults to a draw
        from `nn.rng`. Prompts of unequal lengths are padded on the left, under `attention_mask`.
        A row ends with an `eos_token_id`, the config's by default and none for `()`, and is then
        padded until all have ended. Raises `OutOfRangeError` past the model's `max_length`.
        """
        require_counts(0, max_new_tokens=max_new_tokens)
        prompt = token_ids(ids, self.max_length, "cpu")
        visible = visible_tokens(attention_mask, prompt)
        is_real = np.ones(prompt.shape, bool) if visible is None else visible.numpy()
        if not is_real[:, -1].all():
            raise ArgumentError("a prompt ends in padding, by attention_mask; pad on the left")
        if max_new_tokens > (room := self.max_length - prompt.shape[1]):
            raise OutOfRangeError(
                f"the model takes {self.max_length} tokens and the prompt has {prompt.shape[1]}, "
                f"so max_new_tokens can be at most {room}; got {max_new_tokens}"
            )
        ends = self.config.eos_token_id if eos_token_id is None else eos_token_id
        stops = np.ravel(() if ends is None else ends)
        if stops.size and stops.dtype.kind not in "iu":
            raise ArgumentError(f"expected eos_token_id to be one or more integers, got {ends!r}")
        sampler = Sampler(temperature, top_k, top_p, seed)
        return self._tokens(prompt.numpy(), is_real, max_new_tokens, sampler, stops)

    def _tokens(
        self,
        prompt: NDArray[Any],
        is_real: NDArray[Any],
        count: int,
        sampler: Sampler,
        stops: NDArray[Any],
    ) -> Iterator[NDArray[np.int64]]:
        trains = any(module.training for _, module in nn.walk(self, of=nn.Module))
        pad, ended = self.config.pad_token_id, np.zeros(len(prompt), bool)
        if pad is not None and not 0 <= pad < self.embedding.num_embeddings:
            pad = None
        tokens: Any = None
        with closing(decode(self, prompt, is_real)) as logits:
            for _ in range(count):
                # Step by step, so that the caller's own code, between two tokens, is in neither.
                with nn.no_grad(), nn.visitors.eval_mode(self) if trains else nullcontext():
                    chosen = sampler(logits.send(tokens).numpy())
                if ended.any():
                    chosen = np.where(ended, tokens if pad is None else pad, chosen)
                tokens = chosen
                yield tokens.copy()
                ended |= np.isin(tokens, stops)
                if ended.all():
                    return
