"""`from_pretrained`: from a folder's `config.json` to a loaded model."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import nnkit as nn
from nnkit.checkpoint.files import PathLike
from nnkit.errors import ArgumentError, CheckpointError
from nnkit.graph.dtypes import DTypeLike
from nnkit.models.bert import Bert
from nnkit.models.config import without
from nnkit.models.folders import Source, read_json
from nnkit.models.gpt2 import GPT2
from nnkit.models.llama import Llama
from nnkit.models.resnet import ResNet

# For each `model_type`: our class, and the classes of transformers whose files it reads.
_ARCHITECTURES: dict[str, tuple[Any, list[str]]] = {
    "gpt2": (GPT2, ["GPT2LMHeadModel"]),
    "llama": (Llama, ["LlamaForCausalLM"]),
    "bert": (
        Bert,
        ["BertModel", "BertForSequenceClassification", "BertForMaskedLM", "BertForPreTraining"],
    ),
}


def from_pretrained(
    name_or_folder: PathLike,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    *,
    num_labels: int | None = None,
    revision: str | None = None,
    ignore: Collection[str] = (),
) -> Any:
    """The `GPT2`, `Llama`, `Bert` or `ResNet` in a folder or on the Hugging Face Hub, in eval mode.

    `dtype` defaults to that of the weights. `num_labels` gives a `Bert` or a `ResNet` a new
    classification head, unless it has one of that size. `revision` is a branch, tag or commit on
    the Hub. Raises `CheckpointError` for an architecture or a setting that is not implemented,
    unless the setting is listed in `ignore`, and for weights that do not fit the config.
    """
    source = Source(name_or_folder, revision)
    model = _declared(source.settings(), [ignore] if isinstance(ignore, str) else ignore)
    new = []
    if num_labels is not None:
        if model.head is None:
            raise ArgumentError(f"num_labels is for Bert and ResNet, not {type(model).__name__}")
        config = model.config.with_labels(num_labels)
        if config != model.config:
            model, new = type(model)(config), [model.head]
    with nn.checkpoint.open(source.weights()) as file:
        model.to(_stored_dtype(file) if dtype is None else dtype, device or "cpu")
        options = model.loading(list(file))
        options["skip"] = [*options.get("skip", ()), *new]
        return model.load_state_dict(file, **options).eval()


def _declared(folder: Path, ignore: Collection[str]) -> Any:
    path, generation = folder / "config.json", folder / "generation_config.json"
    settings = without(read_json(path), *ignore)
    if generation.exists() and (ends := read_json(generation).get("eos_token_id")) is not None:
        settings["eos_token_id"] = ends  # chat models list the end of a turn only there
    try:
        architecture = _architecture(settings)
        return architecture(architecture.config_type.from_json(settings))
    except ArgumentError as error:
        raise CheckpointError(f"{path}: {error}") from error


def _architecture(settings: dict[str, Any]) -> Any:
    if "architecture" in settings and "model_type" not in settings:  # as timm writes it
        return ResNet
    kind = settings.get("model_type")
    if kind not in list(_ARCHITECTURES):
        raise ArgumentError(
            f"model_type={kind!r} is not implemented, only {list(_ARCHITECTURES)} and the ResNets "
            "of timm"
        )
    architecture, known = _ARCHITECTURES[kind]
    if (named := settings.get("architectures")) and named not in [[name] for name in known]:
        raise ArgumentError(f"architectures={named!r} is not implemented, only one of {known}")
    return architecture


def _stored_dtype(file: nn.checkpoint.Checkpoint) -> str:
    """That of the largest weight. Quantized weights are widened to float32."""
    forms = [entry.form for name, entry in file.entries.items() if name.endswith("weight")]
    name = max(forms, key=lambda form: form.size).dtype_name if forms else None
    return name if name in ("float16", "bfloat16", "float64") else "float32"
