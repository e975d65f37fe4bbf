"""`LanguageModel`: logits and generation, for any stack of causal layers."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

import nnkit as nn
from nnkit.checkpoint.companions import read_json
from nnkit.errors import ArgumentError, OutOfRangeError
from nnkit.functional.arguments import require_counts
from nnkit.models.config import Config, without
from nnkit.models.decoding import Decoders, Sampler, decode
from nnkit.models.folders import GENERATION
from nnkit.models.parts import Data, start_normally, token_ids, visible_tokens
from nnkit.models.pretrained import Pretrained

Caches = Sequence[nn.KVCache | None]

# Keys of generation_config.json that are obeyed, that arguments stand for, that only shape sampling
# or beams, or that change no token.
_HARMLESS = """
    bos_token_id eos_token_id pad_token_id decoder_start_token_id repetition_penalty
    max_length max_new_tokens do_sample temperature top_k top_p min_p top_h typical_p epsilon_cutoff
    eta_cutoff length_penalty early_stopping renormalize_logits remove_invalid_values
    use_cache cache_implementation cache_config max_cache_len compile_config disable_compile
    prefill_chunk_size low_memory output_attentions output_hidden_states output_scores output_logits
    return_dict_in_generate num_assistant_tokens num_assistant_tokens_schedule assistant_lookbehind
    assistant_confidence_threshold target_lookbehind transformers_version _from_model_config
    _commit_hash
""".split()
# Any other is off if it is null, empty or zero, unless that is a token. These are off at 1.
_OFF_AT_ONE = """
    num_beams num_beam_groups num_return_sequences encoder_repetition_penalty guidance_scale
""".split()


@dataclass(frozen=True, kw_only=True)
class LanguageConfig(Config):
    """`generation` holds the folder's `generation_config.json`, if it has one."""

    tie_word_embeddings: bool = False
    initializer_range: float = 0.02
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = None
    pad_token_id: int | None = None
    generation: dict[str, Any] | None = field(default=None, repr=False, compare=False)

    def to_json(self) -> dict[str, Any]:
        return without(super().to_json(), "generation")

    def generation_settings(self, ignore: Collection[str]) -> dict[str, Any]:
        """The settings that have values. Raises for one that matters and is not obeyed."""
        settings = without(
            self.generation or {}, *([ignore] if isinstance(ignore, str) else ignore)
        )
        settings = {name: value for name, value in settings.items() if value is not None}
        if unknown := [
            name
            for name, value in without(settings, *_HARMLESS).items()
            if (value != 1 if name in _OFF_AT_ONE else value or name.endswith("_id"))
        ]:
            raise ArgumentError(
                f"the settings {unknown} of {GENERATION} are not implemented; to generate without "
                f"them, pass ignore={unknown}"
            )
        return settings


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

    def settings_files(self, config: C, folder: Path) -> dict[str, dict[str, Any]]:
        files, generation = super().settings_files(config, folder), config.generation
        if generation is None and (folder / GENERATION).exists():  # it would override the config
            generation = read_json(folder / GENERATION)
        if generation is not None:
            files[GENERATION] = generation | {"eos_token_id": config.eos_token_id}
        return files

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
        repetition_penalty: float | None = None,
        ignore: Collection[str] = (),
    ) -> Iterator[NDArray[np.int64]]:
        """Yields each step's new tokens, an array `(batch,)`, as in eval mode.

        A temperature of 0 takes the likeliest token. Any other draws from the `top_k` likeliest,
        and of those the fewest that hold `top_p` of the probability; `seed` defaults to a draw
        from `nn.rng`. Prompts of unequal lengths are padded on the left, under `attention_mask`.
        A row ends with an `eos_token_id`, the config's by default and none for `()`, and is then
        padded until all have ended. Raises `OutOfRangeError` past the model's `max_length`.

        `repetition_penalty` is transformers', and defaults to that of `generation_config.json`.
        Raises `ArgumentError` for any other setting there that would change the likeliest tokens,
        unless it is listed in `ignore`.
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
        settings = self.config.generation_settings(ignore)
        if repetition_penalty is None:
            repetition_penalty = settings.get("repetition_penalty", 1.0)
        sampler = Sampler(temperature, top_k, top_p, seed, repetition_penalty)
        pad = settings.get("pad_token_id", self.config.pad_token_id)
        if not (isinstance(pad, int) and 0 <= pad < self.embedding.num_embeddings):
            pad = None
        return self._tokens(prompt.numpy(), is_real, max_new_tokens, sampler, stops, pad)

    def _tokens(
        self,
        prompt: NDArray[Any],
        is_real: NDArray[Any],
        count: int,
        sampler: Sampler,
        stops: NDArray[Any],
        pad: int | None,
    ) -> Iterator[NDArray[np.int64]]:
        trains = any(module.training for _, module in nn.walk(self, of=nn.Module))
        rows, ended = np.arange(len(prompt)), np.zeros(len(prompt), bool)
        seen = None
        tokens: Any = None
        with closing(decode(self, prompt, is_real, count)) as logits:
            for _ in range(count):
                # Step by step, so that the caller's own code, between two tokens, is in neither.
                with nn.no_grad(), nn.visitors.eval_mode(self) if trains else nullcontext():
                    scores = logits.send(tokens).numpy()
                if sampler.repetition_penalty != 1:
                    if seen is None:
                        seen = np.zeros(scores.shape, bool)
                        seen[is_real.nonzero()[0], prompt[is_real]] = True
                    else:
                        seen[rows, tokens] = True
                    scores = sampler.penalized(scores, seen)
                chosen = sampler(scores)
                if ended.any():
                    chosen = np.where(ended, tokens if pad is None else pad, chosen)
                tokens = chosen
                yield tokens.copy()
                ended |= np.isin(tokens, stops)
                if ended.all():
                    return
