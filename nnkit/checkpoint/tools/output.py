"""Writes what a tool made from a source, with the source folder's config and tokenizer files."""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from nnkit.checkpoint import paths
from nnkit.checkpoint.contents import Contents
from nnkit.checkpoint.files import Draft, PathLike, making, reporting
from nnkit.checkpoint.names import abridged
from nnkit.checkpoint.reader import Checkpoint
from nnkit.checkpoint.writer import Size, store
from nnkit.errors import ArgumentError, CheckpointError

_COMPANIONS = tuple(
    ".json .txt .model .spm .vocab .bpe .codes .tiktoken .jinja .yaml .yml .md .py LICENSE".split()
)
_OTHER_FORMATS = tuple(
    ".ckpt .gguf .h5 .hdf5 .keras .msgpack .npy .onnx .pb .pickle .pkl .tar .tflite".split()
)


@dataclass
class Written:
    """The `path` that was written, the bytes of its tensors before and after, the folder's other
    files that were `copied`, and the files or keys of the source that were `left_out`."""

    path: str
    bytes_before: int
    bytes_after: int
    copied: list[str]
    left_out: list[str]


def deliver(
    sources: Sequence[Checkpoint],
    target: PathLike,
    contents: Contents,
    max_shard_size: Size | None,
    dtype_name: str | None = None,
) -> Written:
    source, path = sources[0], os.fspath(target)
    origin = source.files[0].path.removesuffix(paths.INDEX)
    is_folder = paths.names_folder(path) or (
        os.path.isdir(source.path)
        and not os.path.exists(path)
        and not path.endswith((*paths.SUFFIXES, paths.INDEX))
    )
    folder, copied, left_out = path, [], [*source.left_out]
    with reporting("write", path), ExitStack() as stack:
        if is_folder:
            stack.enter_context(making(folder))
            keeps_name = os.path.isdir(source.path) and origin.endswith(".safetensors")
            path = os.path.join(folder, os.path.basename(origin) if keeps_name else paths.DEFAULT)
            if any(os.path.exists(paths.find(os.path.join(folder, x))) for x in paths.PREFERRED):
                path = os.path.join(folder, paths.DEFAULT)  # or that one would hide the result
        _refuse_loss(sources, path)
        if path.lower().endswith(_OTHER_FORMATS):
            raise ArgumentError(
                f"nnkit does not write the format that the name {path} promises; end it in "
                ".safetensors, .npz or .pt"
            )
        drafts = []
        if is_folder and os.path.isdir(source.path):
            in_place = os.path.samefile(source.path, folder)
            weights = {os.path.basename(file.path) for file in source.files}
            for name in _files_in(source.path, folder):
                if not name.endswith(_COMPANIONS) or name.endswith(paths.INDEX):
                    left_out += [] if in_place or name in weights else [name]
                    continue
                text = _retyped(source.path, dtype_name) if name == "config.json" else None
                if text is not None or not in_place:
                    drafts.append(_copy(stack, source.path, folder, name, text))
                    copied.append(name)
        store(path, contents, max_shard_size)
        for draft in drafts:
            draft.publish()
    return Written(paths.find(path), source.contents.nbytes, contents.nbytes, copied, left_out)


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


def _files_in(folder: str, target: str) -> Iterator[str]:
    """At the top and one level down, where pipelines keep their parts' settings."""
    for name in sorted(os.listdir(folder)):
        path = os.path.join(folder, name)
        if name.startswith(".") or not name.isprintable():
            continue
        if os.path.isfile(path):
            yield name
        elif os.path.isdir(path) and not (os.path.islink(path) or os.path.samefile(path, target)):
            for inner in sorted(os.listdir(path)):
                if os.path.isfile(os.path.join(path, inner)) and not inner.startswith("."):
                    yield os.path.join(name, inner)


def _retyped(folder: str, dtype_name: str | None) -> bytes | None:
    """The config with its dtype brought up to date, since readers cast to it. None if it is."""
    with suppress(AttributeError, RecursionError, ValueError):  # then it is copied as it is
        with open(os.path.join(folder, "config.json"), "rb") as file:
            config = json.load(file)
        keys = [
            key for key in ("dtype", "torch_dtype") if config.get(key) not in (None, dtype_name)
        ]
        if keys and dtype_name and not dtype_name.startswith("float8"):
            return json.dumps(config | dict.fromkeys(keys, dtype_name), indent=2).encode() + b"\n"
    return None


def _copy(stack: ExitStack, source: str, target: str, name: str, text: bytes | None) -> Draft:
    stack.enter_context(making(os.path.dirname(path := os.path.join(target, name))))
    draft = stack.enter_context(Draft(path))
    if text is None:
        with reporting("copy", origin := os.path.join(source, name)), open(origin, "rb") as file:
            shutil.copyfileobj(file, draft.file)
    else:
        draft.file.write(text)
    draft.finish()
    return draft
