"""The settings of an architecture. Each key of a `config.json` is used, known to be idle, or
refused."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from types import UnionType
from typing import Any, ClassVar, Literal, Self, get_args, get_origin

from nnkit.errors import ArgumentError

_MOST_LAYERS, _LARGEST = 1000, 2**32
_FIXED = {"pruned_heads": {}, "is_encoder_decoder": False, "quantization_config": None}

# What transformers has written, over the years, into the config of every architecture.
_BOOKKEEPING = """
    _name_or_path _commit_hash _num_labels _attn_implementation_autoset transformers_version
    transformers.js_config model_type architectures dtype torch_dtype id2label label2id
    finetuning_task problem_type task_specific_params tokenizer_class prefix use_cache output_past
    gradient_checkpointing chunk_size_feed_forward return_dict output_attentions
    output_hidden_states torchscript use_bfloat16 tf_legacy_loss sep_token_id
"""


@dataclass(frozen=True, kw_only=True)
class Config:
    """The fields have the names and defaults of the architecture's `config.json`.

    `notes` holds the file's other keys, such as the names of labels, so that they are saved again.
    """

    notes: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    fixed: ClassVar[Mapping[str, object]] = {}  # settings of which one value is implemented
    idle: ClassVar[str] = ""  # keys that do not change what the model computes

    def __post_init__(self) -> None:
        for setting in fields(self):
            name, value = setting.name, getattr(self, setting.name)
            if not _has_type(value, setting.type):
                expected = setting.type.__name__ if type(setting.type) is type else setting.type
                expected = str(expected).replace("typing.Literal", "one of ")
                raise ArgumentError(f"expected {name} to be {expected}, got {value!r}")
            if name.endswith("_id"):
                continue
            least = 0 if _has_type(0.5, setting.type) else 1
            most = _MOST_LAYERS if "layer" in name else _LARGEST
            for number in value if isinstance(value, tuple) else [value]:
                if _has_type(number, float) and not least <= number <= most:
                    raise ArgumentError(f"expected {name} from {least} to {most}, got {value}")

    @classmethod
    def from_json(cls, settings: Mapping[str, Any]) -> Self:
        """Raises `ArgumentError`, with its name, for a setting that is not implemented."""
        own = {setting.name for setting in fields(cls)} - {"notes"}
        notes = {name: value for name, value in settings.items() if name not in own}
        fixed = {**_FIXED, **cls.fixed}
        for name, value in fixed.items():
            if (notes.get(name, value) or None) != (value or None):  # null means off
                raise ArgumentError(f"{name}={notes[name]!r} is not implemented, only {value!r}")
        if unknown := sorted(notes.keys() - {*fixed, *cls.idle.split(), *_BOOKKEEPING.split()}):
            raise ArgumentError(
                f"the settings {unknown} are not implemented; if they do not change what the "
                "model computes, list them in ignore="
            )
        given = {name: value for name, value in settings.items() if name in own}
        lists = {name: tuple(value) for name, value in given.items() if isinstance(value, list)}
        return cls(**given | lists, notes=notes)

    def to_json(self) -> dict[str, Any]:
        own = {setting.name: getattr(self, setting.name) for setting in fields(self)}
        stale = "_name_or_path", "_commit_hash", "transformers_version", "dtype", "torch_dtype"
        return without(self.notes, *stale) | without(own, "notes")


def without(settings: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names}


def _has_type(value: object, kind: Any) -> bool:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return any(_has_type(value, part) for part in parts)
    if origin is Literal:
        return value in parts
    if origin is tuple:
        return isinstance(value, tuple) and all(_has_type(item, parts[0]) for item in value)
    if isinstance(value, bool):
        return kind is bool
    return isinstance(value, (int, float) if kind is float else origin or kind)
