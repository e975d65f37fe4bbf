"""Writes a checkpoint, atomically and durably, in the format that its name asks for."""

import math
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from nnkit.checkpoint import paths
from nnkit.checkpoint.blocks import hold
from nnkit.checkpoint.contents import Contents
from nnkit.checkpoint.files import AtomicFile, PathLike, committing, folder_of, making, reporting
from nnkit.checkpoint.formats import safetensors, shards
from nnkit.checkpoint.formats.safetensors import METADATA
from nnkit.checkpoint.manifest import KEYS, Manifest
from nnkit.checkpoint.names import abridged
from nnkit.checkpoint.reader import Checkpoint
from nnkit.errors import ArgumentError, CheckpointError, DTypeError, FileError

Size: TypeAlias = int | float | str  # bytes, or such as "500MB" or "2GiB"

_FIX = "give the part a file of its own, or delete that checkpoint first"


def write(
    path: PathLike,
    arrays: Mapping[str, Any],
    metadata: Mapping[str, str] | None = None,
    *,
    max_shard_size: Size | None = None,
    expand_ties: bool = False,
) -> None:
    """Writes atomically and durably. Equal contents give equal bytes.

    The file is safetensors unless `path` ends in `.npz`, `.pt`, `.pth` or `.bin`; a folder gets
    `model.safetensors`. Tensors beyond `max_shard_size` go into shards, with an index.
    `arrays` may hold anything with a shape and a dtype that `np.asarray` takes; one at a time is
    converted. `metadata` maps strings to strings.
    """
    if isinstance(arrays, Checkpoint):
        tensors, own, recorded = arrays.contents
        contents = Contents(tensors, own if metadata is None else metadata, recorded)
    elif isinstance(arrays, Mapping):
        tensors = {name: hold(array, name) for name, array in arrays.items()}
        contents = Contents(tensors, metadata or {}, Manifest())
    else:
        raise DTypeError(f"expected a mapping of names to arrays, got {type(arrays).__name__}")
    is_part = isinstance(arrays, Checkpoint) and bool(arrays.left_out)
    names = contents.names() if is_part else None
    store(path, contents.untied() if expand_ties else contents, max_shard_size, replaceable=names)


def store(
    path: PathLike,
    contents: Contents,
    max_shard_size: Size | None = None,
    *,
    replaceable: Collection[str] | None = None,
    may_be_part: bool = False,
    before: Sequence[AtomicFile] = (),
    after: Sequence[AtomicFile] = (),
) -> None:
    """For a part, `replaceable` has the only names that the old checkpoint may hold. What only
    `may_be_part` replaces anything but a checkpoint in which it is recognized.

    The files `before` and `after` are published with the weights, in one writer's turn.
    """
    path = os.fsdecode(path)
    _require_strings(contents)
    contents = contents._replace(metadata={"format": "pt", **contents.metadata})
    single, index = paths.destination(path)
    is_folder, is_index = paths.names_folder(path), path.endswith(paths.INDEX)
    kind, parts = paths.format_for(path), []
    if max_shard_size is not None or is_index:
        if kind != "safetensors":
            raise ArgumentError(f"only safetensors is sharded; {path} needs another suffix")
        parts = shards.split(contents, _bytes_in(max_shard_size))

    @contextmanager
    def commit() -> Iterator[None]:
        with committing(folder_of(single)):
            if replaceable is not None:
                _refuse_replacing_more(path, single, replaceable)
            elif may_be_part:
                _refuse_replacing_whole(path, single, contents)
            for staged in before:
                staged.publish()
            yield
            for staged in after:
                staged.publish()

    with reporting("write", path), making(path) if is_folder else nullcontext():
        if len(parts) > 1 or is_index:
            shards.write(index, single, contents, parts, commit())
            return
        with AtomicFile(single, like=index) as staged:
            _write_single(staged.file, contents, kind)
            staged.finish()
            with commit():
                staged.publish()
                shards.remove(index)


def _replaced(single: str) -> str | None:
    """The checkpoint that a write to `single` replaces, or hides in its folder."""
    old = paths.find(single)
    if not os.path.exists(old) and os.path.basename(single) == paths.DEFAULT:
        old = paths.find(os.path.join(os.path.dirname(single), paths.PREFERRED[1]))
    return old if os.path.exists(old) and os.path.getsize(old) else None


def _refuse_replacing_whole(path: str, single: str, contents: Contents) -> None:
    """Raises if the old checkpoint has just these names and shapes under some key, and more."""
    shapes = {name: x.spec.shape for name, x in contents.untied().tensors.items()}
    if not shapes or (old := _replaced(single)) is None:
        return
    try:
        with Checkpoint(old, verify=False, key="") as file:
            whole = file.contents
    except (CheckpointError, FileError):  # a save may replace what nothing can read
        return
    scales, first = {*(whole.manifest.scales or {}).values()}, min(shapes)
    stored = {
        name: x.spec.shape for name, x in whole.untied().tensors.items() if name not in scales
    }
    for prefix in (name.removesuffix(first) for name in stored if name.endswith(f".{first}")):
        part = {x.removeprefix(prefix): stored[x] for x in stored if x.startswith(prefix)}
        if part == shapes and (lost := [x for x in stored if not x.startswith(prefix)]):
            raise CheckpointError(
                f"this is the part {prefix[:-1]!r:.200} of {old}, and writing it to {path} would "
                f"lose {abridged(lost, 5)}; {_FIX}"
            )


def _refuse_replacing_more(path: str, single: str, replaceable: Collection[str]) -> None:
    if (old := _replaced(single)) is None:
        return
    try:
        with Checkpoint(old, verify=False, key="") as file:
            scales = {*(file.manifest.scales or {}).values()}
            lost = sorted({*file.contents.names()} - {*replaceable} - scales)
    except CheckpointError as error:
        raise CheckpointError(
            f"a part cannot replace what may be a whole ({error}); {_FIX}"
        ) from None
    if lost:
        raise CheckpointError(
            f"writing a part to {path} would lose {abridged(lost, 5)}, which {old} holds; {_FIX}"
        )


def _write_single(file: BinaryIO, contents: Contents, kind: str) -> None:
    if kind == "safetensors":
        safetensors.write(file, contents)
        return
    for name, tensor in contents.tensors.items():
        if tensor.spec.packed:
            raise CheckpointError(
                f"the {kind} format cannot hold {name!r:.200}, a {tensor.spec}; use safetensors"
            )
    from nnkit.checkpoint.formats import (
        npz,
        pytorch,  # zipfile is slow to import
    )

    (npz if kind == "npz" else pytorch).write(file, contents)


def _require_strings(contents: Contents) -> None:
    if not isinstance(contents.metadata, Mapping):
        raise DTypeError(f'expected metadata such as {{"note": "text"}}, got {contents.metadata!r}')
    for key, value in contents.metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise DTypeError(f"metadata maps strings to strings, got {key!r}: {value!r}; use str()")
        if key in KEYS:
            raise ArgumentError(f"the metadata key {key!r} is nnkit's own; use another")
    for name in contents.tensors:
        if not isinstance(name, str) or name == METADATA:
            raise ArgumentError(f"{name!r} cannot name a tensor in a file; use another string")
    try:
        "".join([*contents.names(), *contents.metadata, *contents.metadata.values()]).encode()
    except UnicodeEncodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end]
        raise ArgumentError(f"names and metadata must be valid Unicode, unlike {near!r}") from None


def _bytes_in(size: Size | None) -> float:
    if size is None:
        return math.inf
    count = size
    if found := re.fullmatch(r"(\d+\.?\d*) *(?:([KMGT])(I?))?B?", str(size).strip().upper()):
        count = float(found[1]) * (1024 if found[3] else 1000) ** " KMGT".index(found[2] or " ")
    if isinstance(count, bool) or not isinstance(count, int | float | np.integer) or not count >= 1:
        raise ArgumentError(f'expected a shard size such as "500MB" or "2GiB", got {size!r}')
    return count
