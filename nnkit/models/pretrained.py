"""`Pretrained`: a module that is declared by a config, and saves itself for other libraries."""

import json
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from numpy.typing import NDArray

import nnkit as nn
from nnkit.checkpoint.files import PathLike, reporting
from nnkit.errors import ArgumentError, StructureError
from nnkit.models.config import Config
from nnkit.models.folders import write_text

C = TypeVar("C", bound=Config)
Arrays = dict[str, NDArray[Any]]

_FOR_TRAINING = {"training", "statistics_frozen", "p", "dropout", "momentum"}
_FOR_TRAINING |= {"padding_idx", "sparse", "scale_grad_by_freq"}  # of an embedding's gradient


class Pretrained(nn.Module, Generic[C]):
    """Fields have the names that the architecture's own library gives them. A subclass overrides
    `loading` and `exported` where its files differ from its fields."""

    config_type: ClassVar[type[Config]]
    head: ClassVar[str | None] = None  # the attribute that `num_labels` replaces

    def __init__(self, config: C) -> None:
        if not isinstance(config, self.config_type):
            expected, given = self.config_type.__name__, type(config).__name__
            raise ArgumentError(f"expected a {expected}, got {given}")
        self.config = config

    def loading(self, stored: list[str]) -> dict[str, Any]:
        """The options of `load` for a file with these names."""
        return {}

    def exported(self, arrays: Arrays) -> Arrays:
        """A state dict as the architecture's own library stores it."""
        return arrays

    def current_config(self) -> C:
        """`config`, with what has changed in the model since it was declared."""
        return self.config

    def save_pretrained(self, folder: PathLike, max_shard_size: int | str | None = None) -> None:
        """Writes `config.json` and the weights, for `from_pretrained` and for transformers or timm.

        Raises `StructureError`, and writes nothing, if no config describes the model any more.
        """
        folder, config = Path(folder), self.current_config()
        self._require_described_by(config)
        arrays = self.exported(self.state_dict())
        dtype = max(arrays.values(), key=lambda array: array.size).dtype.name
        settings = config.to_json()
        if "model_type" in settings:
            settings["dtype"] = dtype
        text = json.dumps(settings, indent=2, sort_keys=True) + "\n"
        with reporting("make", folder):
            folder.mkdir(parents=True, exist_ok=True)
        nn.checkpoint.write(folder, arrays, max_shard_size=max_shard_size)
        write_text(folder / "config.json", text)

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
