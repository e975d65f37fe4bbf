"""Writes what a tool made from a source, with the source folder's config and tokenizer files."""

import os
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from nnkit.checkpoint import paths
from nnkit.checkpoint.companions import CONFIG, holds_weights, settings_in, stage_file, survey
from nnkit.checkpoint.contents import Contents
from nnkit.checkpoint.files import PathLike, making, reporting
from nnkit.checkpoint.names import abridged
from nnkit.checkpoint.quantized import MARK, foreign_weights
from nnkit.checkpoint.reader import Checkpoint
from nnkit.checkpoint.writer import Size, store
from nnkit.errors import ArgumentError, CheckpointError


@dataclass
class Written:
    """The `path` that was written, the bytes of its tensors before and after, the folder's other
    files that were `copied`, and the files or keys of the source that were `left_out`.
    `placeholders` are the classes and functions that a PyTorch file names, which were not run."""

    path: str
    bytes_before: int
    bytes_after: int
    copied: list[str]
    left_out: list[str]
    placeholders: list[str]


def deliver(
    sources: Sequence[Checkpoint],
    target: PathLike,
    contents: Contents,
    max_shard_size: Size | None,
    dtype_name: str | None = None,
    dropped: Collection[str] = (),
) -> Written:
    source, path = sources[0], os.fspath(target)
    from_folder = os.path.isdir(source.path)
    to_folder = paths.names_folder(path) or (
        from_folder
        and not os.path.exists(path)
        and not path.lower().endswith((*paths.SUFFIXES, *paths.OTHER_SUFFIXES, paths.INDEX))
    )
    folder = path if to_folder else os.path.dirname(path) or os.curdir
    with reporting("write", path), ExitStack() as stack:
        if to_folder:
            stack.enter_context(making(folder))
            path = os.path.join(folder, _name_in(folder, source))
        _refuse_loss(sources, path)
        if path.lower().endswith((*paths.OTHER_SUFFIXES, ".ckpt")):
            raise ArgumentError(
                f"nnkit does not write the format that the name {path} promises; end it in "
                ".safetensors, .npz or .pt"
            )

        files: dict[str, str | dict[str, Any]] = {}
        left_out = [*source.left_out]
        if from_folder and not os.path.samefile(source.path, folder):
            companions, rest = survey(source.path, folder)
            weights = {os.path.basename(file.path) for file in source.files}
            companions = [name for name in companions if name not in weights]
            files |= {name: os.path.join(source.path, name) for name in companions if to_folder}
            left_out += sorted({*companions, *rest} - weights - files.keys())

        old = config_of(source.path if CONFIG in files else folder if to_folder else path)
        keeps_config = "model_type" in old and CONFIG not in files
        if (config := _describing(old, contents, dtype_name)) != old:
            files[CONFIG] = config

        pending = [stage_file(stack, folder, name, content) for name, content in files.items()]
        is_part = (source.left_out or dropped or keeps_config) and not _is_among(sources, path)
        store(
            path,
            contents,
            max_shard_size,
            replaceable=[*contents.names(), *dropped] if is_part else None,
            # If the process dies in between, integers never lie under a config for floats.
            before=pending if contents.manifest.scales else (),
            after=() if contents.manifest.scales else pending,
        )
    sizes = source.contents.nbytes, contents.nbytes
    return Written(paths.find(path), *sizes, [*files], left_out, [*source.placeholders])


def _name_in(folder: str, source: Checkpoint) -> str:
    name = os.path.basename(source.files[0].path.removesuffix(paths.INDEX))
    is_hidden = any(os.path.exists(paths.find(os.path.join(folder, x))) for x in paths.PREFERRED)
    keeps_name = os.path.isdir(source.path) and name.endswith(".safetensors") and not is_hidden
    return name if keeps_name else paths.DEFAULT


def _is_among(sources: Sequence[Checkpoint], path: str) -> bool:
    """Whether what a write to `path` replaces, or hides in its folder, is a source."""
    old = paths.replaced_by(path)
    return old is not None and any(os.path.samefile(x.files[0].path, old) for x in sources)


def _refuse_loss(sources: Sequence[Checkpoint], path: str) -> None:
    replaced = list(filter(os.path.exists, paths.destination(path)))
    for source in sources:
        if not any(os.path.samefile(source.files[0].path, old) for old in replaced):
            continue
        if not source.is_flat:
            raise CheckpointError(
                f"{source.path} holds more than was read, and writing over it would lose "
                f"{abridged(source.left_out) or 'its structure'}; choose another target"
            )
        if not source.format.startswith(written := paths.format_for(path)):
            raise CheckpointError(
                f"{source.path} is in the format {source.format}, and writing over it would turn "
                f"it into {written}; choose another target"
            )


def config_of(path: str) -> dict[str, Any]:
    """The config of a folder, or of the transformers folder whose weights are at `path`."""
    if os.path.isdir(path):
        return settings_in(path)
    folder, name = os.path.split(path.removesuffix(paths.INDEX))
    has_default = os.path.exists(paths.find(os.path.join(folder, paths.DEFAULT)))
    is_model = name == paths.DEFAULT or (name in paths.PREFERRED and not has_default)
    config = settings_in(folder or os.curdir) if is_model else {}
    return config if "model_type" in config else {}


def _describing(
    config: dict[str, Any], contents: Contents, dtype_name: str | None
) -> dict[str, Any]:
    """The config with the dtype that readers are to cast to, and `MARK` if there are scales."""
    config = dict(config)
    if dtype_name and not dtype_name.startswith("float8"):
        config |= {key: dtype_name for key in ("dtype", "torch_dtype") if config.get(key)}
    if contents.manifest.scales and config.keys() & {"model_type", "_class_name"}:
        config["quantization_config"] = MARK
    elif config.get("quantization_config") == MARK:
        del config["quantization_config"]
    return config


def require_unquantized(source: Checkpoint, action: str, by_names: bool = True) -> None:
    """Raises if the names of its tensors, or its config, show another library's quantization."""
    if by_names and (weights := foreign_weights(source.contents)):
        name, parts = next(iter(weights.items()))
        evidence = f"{name!r:.200} is packed or scaled, and needs {abridged(parts)}"
    elif (settings := config_of(source.path).get("quantization_config")) and settings != MARK:
        evidence = f"its config has the quantization_config {settings!r:.200}"
    else:
        return
    raise CheckpointError(
        f"cannot {action} {source.path}, which another library has quantized: {evidence}; start "
        "from the unquantized weights"
    )


def further_weights(source: Checkpoint) -> list[str]:
    """The adapters, heads and modules that a folder holds in files of their own."""
    if not os.path.isdir(source.path):
        return []
    own = {os.path.basename(file.path) for file in source.files}
    with reporting("read", source.path):
        return [x for x in survey(source.path)[0] if holds_weights(x) and x not in own]
