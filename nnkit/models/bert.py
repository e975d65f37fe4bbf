"""BERT: an encoder with layer norms after each branch, and an optional classification head."""

import fnmatch
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import nnkit as nn
from nnkit.checkpoint.companions import CONFIG
from nnkit.checkpoint.names import renaming
from nnkit.functional.arguments import require_multiple
from nnkit.functional.multihead import split_heads
from nnkit.models import parts
from nnkit.models.config import Config, without
from nnkit.models.parts import ACTIVATIONS, Activation, Attend, Data
from nnkit.models.pretrained import Arrays, Pretrained

_CLASSIFIER = "BertForSequenceClassification"
_OLD_NAMES = {r"^bert\.": "", r"\.gamma$": ".weight", r"\.beta$": ".bias"}


@dataclass(frozen=True, kw_only=True)
class BertConfig(Config):
    """The settings of a `Bert`, named as in transformers' `config.json`."""

    vocab_size: int = 30522
    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    hidden_act: Activation = "gelu"
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    layer_norm_eps: float = 1e-12
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    classifier_dropout: float | None = None
    initializer_range: float = 0.02
    pad_token_id: int | None = 0
    num_labels: int | None = None  # None for no head

    fixed: ClassVar = {
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "add_cross_attention": False,
    }
    idle = """bos_token_id eos_token_id tie_word_embeddings directionality pooler_fc_size
        pooler_num_attention_heads pooler_num_fc_layers pooler_size_per_head pooler_type
        sbert_ce_default_activation_function sentence_transformers"""

    @classmethod
    def from_json(cls, settings: Mapping[str, Any]) -> Self:
        names = settings.get("id2label")
        count = len(names) if isinstance(names, dict) else settings.get("num_labels", 2)
        has_head = settings.get("architectures") == [_CLASSIFIER]
        return super().from_json({**settings, "num_labels": count if has_head else None})

    def to_json(self) -> dict[str, Any]:
        settings = without(super().to_json(), "num_labels")
        if self.num_labels is None:
            return settings | {"model_type": "bert", "architectures": ["BertModel"]}
        settings.setdefault("id2label", {str(n): f"LABEL_{n}" for n in range(self.num_labels)})
        return settings | {"model_type": "bert", "architectures": [_CLASSIFIER]}

    def with_labels(self, count: int | None) -> Self:
        notes = without(self.notes, "id2label", "label2id", "_num_labels", "problem_type")
        return self if count == self.num_labels else replace(self, num_labels=count, notes=notes)


class Embeddings(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        width = config.hidden_size
        self.word_embeddings = nn.Embedding(config.vocab_size, width, config.pad_token_id)
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, width)
        self.token_type_embeddings = nn.Embedding(config.type_vocab_size, width)
        self.LayerNorm = nn.LayerNorm(width, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, ids: nn.Tensor, types: nn.Tensor) -> nn.Tensor:
        x = self.word_embeddings(ids) + self.token_type_embeddings(types)
        x = x + self.position_embeddings(nn.arange(ids.shape[1], device=ids.device))
        return self.dropout(self.LayerNorm(x))


class Attention(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        width = config.hidden_size
        self.head_dim = width // config.num_attention_heads
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.attend = Attend(config.attention_probs_dropout_prob, is_causal=False)

    def forward(self, x: nn.Tensor, visible: nn.Tensor | None) -> nn.Tensor:
        layers = self.query, self.key, self.value
        q, k, v = (split_heads(layer(x), self.head_dim) for layer in layers)
        return self.attend(q, k, v, visible)


class Output(nn.Module):
    """Projects a branch, adds it to what the branch began with, and normalizes the sum."""

    def __init__(self, in_features: int, config: BertConfig) -> None:
        self.dense = nn.Linear(in_features, config.hidden_size)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, branch: nn.Tensor, x: nn.Tensor) -> nn.Tensor:
        return self.LayerNorm(x + self.dropout(self.dense(branch)))


class Block(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        self.attention: dict[str, Any] = {
            "self": Attention(config),
            "output": Output(width, config),
        }
        self.intermediate = nn.Sequential(
            {"dense": nn.Linear(width, inner), "act": ACTIVATIONS[config.hidden_act]()}
        )
        self.output = Output(inner, config)

    def forward(self, x: nn.Tensor, visible: nn.Tensor | None) -> nn.Tensor:
        x = self.attention["output"](self.attention["self"](x, visible), x)
        return self.output(self.intermediate(x), x)


class Bert(Pretrained[BertConfig]):
    """transformers' `BertModel` or, with `num_labels`, its `BertForSequenceClassification`."""

    config_type, head = BertConfig, "classifier"
    dropouts: ClassVar = {
        "hidden_dropout_prob": "*.dropout",
        "attention_probs_dropout_prob": "*.attend",
        "classifier_dropout": "dropout",
    }

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        width, dropout = config.hidden_size, config.classifier_dropout
        require_multiple("hidden_size", width, "num_attention_heads", config.num_attention_heads)
        self.embeddings = Embeddings(config)
        self.encoder = {"layer": [Block(config) for _ in range(config.num_hidden_layers)]}
        self.pooler = nn.Sequential({"dense": nn.Linear(width, width), "act": nn.Tanh()})
        self.dropout = nn.Dropout(config.hidden_dropout_prob if dropout is None else dropout)
        self.classifier = nn.Linear(width, config.num_labels) if config.num_labels else None
        parts.start_normally(self, config.initializer_range)

    def forward(
        self, ids: Data, attention_mask: Data | None = None, token_type_ids: Data | None = None
    ) -> nn.Tensor:
        """The last hidden states `(batch, length, hidden_size)` or, if there is a head, logits
        `(batch, num_labels)`. Each argument is `(batch, length)`; the mask is 0 at padding."""
        device = self.embeddings.word_embeddings.weight.device
        ids = parts.token_ids(ids, self.config.max_position_embeddings, device)
        visible = parts.visible_tokens(attention_mask, ids)
        if token_type_ids is None:
            token_type_ids = nn.zeros_like(ids)
        x = self.embeddings(ids, parts.per_token("token_type_ids", token_type_ids, ids))
        for block in self.encoder["layer"]:
            x = block(x, visible)
        if self.classifier is None:
            return x
        return self.classifier(self.dropout(self.pooler(x[:, 0])))

    def loading(self, stored: list[str]) -> dict[str, Any]:
        names = [name.removeprefix("bert.") for name in stored]
        unused = [x for x in ("cls.*", "embeddings.position_ids") if fnmatch.filter(names, x)]
        has_pooler = any(name.startswith(("pooler.", "classifier.")) for name in names)
        return {
            "rename": _OLD_NAMES,
            "allow_unexpected": unused,  # the heads of pretraining, and a range of positions
            "skip": [] if has_pooler else ["pooler"],
        }

    def carried(self, stored: list[str]) -> dict[str, str]:
        names = renaming(_OLD_NAMES, stored)
        is_tied = self.config.notes.get("tie_word_embeddings", True)  # then a copy would go stale
        copy = "cls.predictions.decoder.weight" if is_tied else None
        return {old: new for old, new in names.items() if new.startswith("cls.") and new != copy}

    def _pretraining_heads(self) -> Arrays:
        """The heads that the model was loaded with, unless a classifier has taken their place."""
        return self.origin.arrays if self.origin and self.classifier is None else {}

    def exported(self, arrays: Arrays) -> Arrays:
        heads = self._pretraining_heads()
        prefix = "bert." if heads or self.classifier is not None else ""
        return {x if x.startswith("classifier.") else prefix + x: arrays[x] for x in arrays} | heads

    def settings_files(self, config: BertConfig, folder: Path) -> dict[str, dict[str, Any]]:
        files = super().settings_files(config, folder)
        if self._pretraining_heads() and config.notes.get("architectures") != [_CLASSIFIER]:
            files[CONFIG]["architectures"] = config.notes.get("architectures")
        return files

    def current_config(self) -> BertConfig:
        return self.config.with_labels(getattr(self.classifier, "out_features", None))
