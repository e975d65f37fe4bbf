"""`Pretrained`: a module that is declared by a config, and saves itself for other libraries."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from numpy.typing import NDArray

import nnkit as nn
from nnkit.checkpoint.blocks import hold
from nnkit.checkpoint.companions import CONFIG, stage_file
from nnkit.checkpoint.contents import Contents
from nnkit.checkpoint.files import PathLike, reporting
from nnkit.checkpoint.manifest import Manifest
from nnkit.checkpoint.names import Patterns, matching
from nnkit.checkpoint.quantized import MARK
from nnkit.checkpoint.scaled import Scaled, with_parts
from nnkit.checkpoint.writer import store
from nnkit.errors import ArgumentError, FileError, StructureError
from nnkit.models.config import Config
from nnkit.models.folders import ModelFolder
from nnkit.models.parts import Attend
from nnkit.visitors.save import stored_state

C = TypeVar("C", bound=Config)
Arrays = dict[str, NDArray[Any]]

_FOR_TRAINING = {"training", "statistics_frozen", "p", "dropout", "momentum"}
_FOR_TRAINING |= {"padding_idx", "sparse", "scale_grad_by_freq"}  # of an embedding's gradient


class Origin:
    """Where a model was loaded from, and the tensors there that it has no fields for."""

    def __init__(self, source: ModelFolder, arrays: Arrays) -> None:
        self.source, self.arrays = source, arrays


class Pretrained(nn.Module, Generic[C]):
    """Fields have the names that the architecture's own library gives them. A subclass overrides
    `loading` and `exported` where its files differ from its fields."""

    config_type: ClassVar[type[Config]]
    head: ClassVar[str | None] = None  # the attribute that `num_labels` replaces
    dropouts: ClassVar[Mapping[str, Patterns]] = {}  # the layers that each rate of the config sets
    origin: Origin | None = None  # what `save_pretrained` carries along

    def __init__(self, config: C) -> None:
        if not isinstance(config, self.config_type):
            expected, given = self.config_type.__name__, type(config).__name__
            raise ArgumentError(f"expected a {expected}, got {given}")
        self.config = config

    def loading(self, stored: list[str]) -> dict[str, Any]:
        """The options of `load` for a file with these names."""
        return {}

    def carried(self, stored: list[str]) -> dict[str, str]:
        """The names in a file that are not loaded but kept in `origin`, and their names there."""
        return {}

    def settings_files(self, config: C, folder: Path) -> dict[str, dict[str, Any]]:
        """The JSON files that describe the model, by name."""
        return {CONFIG: config.to_json()}

    def exported(self, arrays: Arrays) -> Arrays:
        """A state dict as the architecture's own library stores it.

        A quantized weight is no array: it can only be renamed, or transposed with `.T`.
        """
        return arrays

    def current_config(self) -> C:
        """`config`, with what has changed in the model since it was declared."""
        return self.config

    def save_pretrained(self, folder: PathLike, max_shard_size: int | str | None = None) -> None:
        """Writes `config.json` and the weights, for `from_pretrained` and for transformers or timm.

        What the model's source held besides, such as its tokenizer, is carried along. A quantized
        model stays so, and other libraries refuse its folder.
        Raises `StructureError`, and writes nothing, if no config describes the model any more.
        """
        folder, config = Path(folder), self.current_config()
        self._require_described_by(config)
        config = self._with_dropout_rates(config)
        arrays: dict[str, Any] = self.exported(stored_state(self))
        quantized = {name: x for name, x in arrays.items() if isinstance(x, Scaled)}
        tensors = {name: quantized.get(name) or hold(x, name) for name, x in arrays.items()}
        contents = with_parts(Contents(tensors, {}, Manifest()), quantized)
        files = self.settings_files(config, folder)
        if "model_type" in files[CONFIG]:
            weights = (x for _, x in nn.walk(self, of=nn.Parameter))
            files[CONFIG]["dtype"] = max(weights, key=lambda x: x.size).dtype.name
            if quantized:
                files[CONFIG]["quantization_config"] = MARK
        copies, failure = {}, None
        try:
            copies = self.origin.source.companions(folder) if self.origin else {}
        except FileError as error:  # no reason to lose the weights
            failure = error
        sorted_files = {name: dict(sorted(x.items())) for name, x in files.items()}
        with reporting("write", folder), ExitStack() as stack:
            folder.mkdir(parents=True, exist_ok=True)
            pending = [stage_file(stack, str(folder), *x) for x in (copies | sorted_files).items()]
            # If the process dies in between, integers never lie under a config for floats.
            before, after = (pending, []) if quantized else ([], pending)
            store(folder, contents, max_shard_size, before=before, after=after)
        if failure:
            warnings.warn(
                f"{folder} has the model, but lacks any tokenizer or further modules of its source "
                f"({failure}); save again once that can be read",
                stacklevel=2,
            )

    def _with_dropout_rates(self, config: C) -> C:
        declared = type(self)(config)
        for setting, patterns in self.dropouts.items():
            rates = _rates(self, patterns)
            if len(rates) > 1:
                warnings.warn(
                    f"the config has one {setting} for layers whose rates are {sorted(rates)}, so "
                    "it keeps its own; give them one rate, or set them again after loading",
                    stacklevel=3,
                )
            elif rates != _rates(declared, patterns):
                changed: dict[str, Any] = {setting: rates.pop()}
                declared = type(self)(config := replace(config, **changed))
        return config

    def _require_described_by(self, config: C) -> None:
        declared = type(self)(config)
        try:
            scalars = list(nn.walk(self, declared, of=nn.Scalar))
        except StructureError as error:
            fix = "use save() for a model of your own"
            if any(nn.walk(self, of=nn.LoRA)):
                fix = "merge its adapters first: nn.visitors.replace(model, nn.LoRA, nn.LoRA.merge)"
            raise StructureError(f"the model no longer fits its config; {fix}. {error}") from error
        ours, theirs = (_layers(model) for model in (self, declared))
        layers = [(name, ours.get(name), theirs.get(name)) for name in ours | theirs]
        for name, found, expected in [*scalars, *layers]:
            if found != expected:
                raise StructureError(
                    f"{name} is {found}, but the config gives {expected}; assign a config that "
                    "agrees, or use save()"
                )


def _layers(model: nn.Module) -> dict[str, object]:
    """The type of each layer, and its settings that change the results, such as a stride."""
    found: dict[str, object] = {}
    for name, layer in nn.walk(model, of=nn.Module):
        found[name] = type(layer).__name__
        for key, value in vars(layer).items() if layer is not model else ():
            if isinstance(value, int | float | str | tuple) and key not in _FOR_TRAINING:
                found[f"{name}.{key}"] = value
    return found


def _rates(model: nn.Module, patterns: Patterns) -> set[float]:
    layers = dict(nn.walk(model, of=(nn.Dropout, Attend)))
    chosen = [layers[name] for name in matching(patterns, layers)]
    return {float(x.p if isinstance(x, nn.Dropout) else x.dropout) for x in chosen}
