"""Llama: rotary positions, RMS norms, gated feed-forward layers, and heads that share keys."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np

import nnkit as nn
from nnkit.errors import ArgumentError
from nnkit.functional.arguments import require_multiple
from nnkit.functional.multihead import split_heads
from nnkit.models.config import without
from nnkit.models.language import Caches, LanguageConfig, LanguageModel
from nnkit.models.parts import ACTIVATIONS, Activation, Attend

Rotate = Callable[[nn.Tensor], nn.Tensor]


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(LanguageConfig):
    """The settings of a `Llama`, named as in transformers' `config.json`."""

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: Activation = "silu"
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    attention_dropout: float = 0.0
    bos_token_id: int | None = 1
    eos_token_id: int | tuple[int, ...] | None = 2

    fixed: ClassVar = {"rope_interleaved": False, "partial_rotary_factor": 1.0}
    idle = "is_llama_config pretraining_tp"

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @classmethod
    def from_json(cls, settings: Mapping[str, Any]) -> Self:
        rope = settings.get("rope_parameters")  # since transformers 5, both settings in one
        if isinstance(rope, dict) and not settings.get("rope_scaling"):
            theta = rope.get("rope_theta", settings.get("rope_theta", cls.rope_theta))
            apart = {"rope_theta": theta, "rope_scaling": without(rope, "rope_theta")}
            settings = without(settings, "rope_parameters") | apart
        return super().from_json(settings)

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}


class Attention(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        self.head_dim = size = config.head_size
        width, bias = config.hidden_size, config.attention_bias
        self.q_proj = nn.Linear(width, config.num_attention_heads * size, bias)
        self.k_proj = nn.Linear(width, config.key_heads * size, bias)
        self.v_proj = nn.Linear(width, config.key_heads * size, bias)
        self.attend = Attend(config.attention_dropout, is_causal=True)
        self.o_proj = nn.Linear(config.num_attention_heads * size, width, bias)

    def forward(
        self, x: nn.Tensor, rotate: Rotate, visible: nn.Tensor | None, cache: nn.KVCache | None
    ) -> nn.Tensor:
        layers = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (split_heads(layer(x), self.head_dim) for layer in layers)
        return self.o_proj(self.attend(rotate(q), rotate(k), v, visible, cache))


class MLP(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        self.gate_proj = nn.Linear(width, inner, config.mlp_bias)
        self.up_proj = nn.Linear(width, inner, config.mlp_bias)
        self.down_proj = nn.Linear(inner, width, config.mlp_bias)
        self.act_fn = ACTIVATIONS[config.hidden_act]()

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config)

    def forward(
        self, x: nn.Tensor, rotate: Rotate, visible: nn.Tensor | None, cache: nn.KVCache | None
    ) -> nn.Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotate, visible, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Transformer(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        turns = frequencies(config.head_size, config.rope_theta, config.rope_scaling)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.rotary_emb = nn.RotaryEmbedding(
            config.head_size, config.max_position_embeddings, frequencies=turns
        )
        self.layers = [Block(config) for _ in range(config.num_hidden_layers)]
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(
        self, ids: nn.Tensor, positions: nn.Tensor, visible: nn.Tensor | None, caches: Caches
    ) -> nn.Tensor:
        x, rotate = self.embed_tokens(ids), partial(self.rotary_emb, positions=positions)
        for block, cache in zip(self.layers, caches, strict=True):
            x = block(x, rotate, visible, cache)
        return self.norm(x)


class Llama(LanguageModel[LlamaConfig]):
    """transformers' `LlamaForCausalLM`."""

    config_type = LlamaConfig
    dropouts: ClassVar = {"attention_dropout": "*.attend"}

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config)
        heads = config.num_attention_heads
        require_multiple("num_attention_heads", heads, "num_key_value_heads", config.key_heads)
        self.model = Transformer(config)
        self.add_head()
        self.max_length = config.max_position_embeddings
        self.cache_shape = config.num_hidden_layers, config.key_heads, config.head_size

    @property
    def embedding(self) -> nn.Embedding:
        return self.model.embed_tokens

    def hidden_states(self, *inputs: Any) -> nn.Tensor:
        return self.model(*inputs)

    def loading(self, stored: list[str]) -> dict[str, Any]:
        return {"allow_unexpected": [name for name in stored if name.endswith(".inv_freq")]}


_NEEDS = {
    "default": [],
    "linear": ["factor"],
    "llama3": ["factor", "high_freq_factor", "low_freq_factor", "original_max_position_embeddings"],
}


def frequencies(head_dim: int, theta: float, scaling: dict[str, Any] | None) -> list[float]:
    """The rotary frequencies in radians a position, for each pair of features."""
    scaling = scaling or {}
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    numbers = without(scaling, "rope_type", "type")
    if kind not in list(_NEEDS):
        raise ArgumentError(f"rope_scaling of type {kind!r} is not implemented, only {[*_NEEDS]}")
    is_positive = all(isinstance(x, int | float) and x > 0 for x in (theta, *numbers.values()))
    if sorted(numbers) != _NEEDS[kind] or not is_positive:
        raise ArgumentError(
            f"expected a positive rope_theta, and rope_scaling of type {kind!r} with the positive "
            f"numbers {_NEEDS[kind]}; got {theta} and {numbers}"
        )
    unscaled = theta ** (-np.arange(0, head_dim, 2) / head_dim)
    scaled = unscaled / numbers.get("factor", 1)
    if kind == "llama3":  # pairs that turn often within the original length keep their frequency
        turns = unscaled * numbers["original_max_position_embeddings"] / (2 * np.pi)
        kept = np.interp(turns, [numbers["low_freq_factor"], numbers["high_freq_factor"]], [0, 1])
        scaled = kept * unscaled + (1 - kept) * scaled
    return [float(frequency) for frequency in scaled]
