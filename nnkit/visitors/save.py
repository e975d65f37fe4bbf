"""Takes a tree's state out: into a file, or into arrays."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnkit import checkpoint
from nnkit.autograd.modes import modes
from nnkit.autograd.streams import RandomStream
from nnkit.checkpoint.files import PathLike
from nnkit.checkpoint.manifest import Manifest, ScalarValue
from nnkit.checkpoint.writer import Size
from nnkit.fields.tensors import Field
from nnkit.visitors.members import Member, ScalarSlot, Tree, members, stored_members
from nnkit.visitors.names import Patterns, restricted
from nnkit.visitors.walk import is_absent, walk


def save(
    tree: Tree,
    path: PathLike,
    only: Patterns | None = None,
    max_shard_size: Size | None = None,
    metadata: Mapping[str, str] | None = None,
    *,
    expand_ties: bool = False,
) -> None:
    """Writes the tree, or the members that match `only`, in the way of `nn.checkpoint.write`.

    The checkpoint is replaced atomically and durably, and equal state gives equal bytes. A tied
    tensor is stored once, unless `expand_ties` stores it under each of its names.
    """
    everything = stored_members(tree)
    for item, _ in everything:  # first, since starting one draws from `nn.rng`
        if isinstance(item, RandomStream):
            item.ensure_started()
    if only is not None:
        chosen = restricted(everything, only)
        everything = [member for member in everything if member.name in chosen]
    tensors, manifest = _collect(everything)
    checkpoint.write(
        path,
        tensors,
        metadata,
        max_shard_size=max_shard_size,
        expand_ties=expand_ties,
        manifest=manifest,
    )


def _collect(chosen: Iterable[Member]) -> tuple[dict[str, Any], Manifest]:
    tensors, streams, ties, full_precision = {}, {}, {}, []
    scalars: dict[str, ScalarValue] = {}
    plain = _plain_storage()
    for item, names in chosen:
        name = names[0]
        if isinstance(item, Field) and item.persistent and not is_absent(item):
            tensors[name] = item._data if type(item._data) is plain else item.current(name)
            if item.full_precision:
                full_precision.append(name)
        elif isinstance(item, ScalarSlot):
            scalars[name] = item.get()
        elif isinstance(item, RandomStream):
            streams[name] = item.tolist()
        else:
            continue
        for further in names[1:]:
            ties[further] = name
    return tensors, Manifest(None, scalars, streams, ties, sorted(full_precision))


def _plain_storage() -> Any:
    """The type of storage that holds a field's value as it is. Under a trace, none does."""
    return np.ndarray if modes.trace is None else None


def state_dict(tree: Tree, expand_ties: bool = False) -> dict[str, NDArray[Any]]:
    """The tensors that `save` would write, as independent NumPy arrays."""
    rows: Iterable[tuple[Any, ...]] = walk(tree)
    if expand_ties:
        first_names = {name for name, _ in rows}
        rows = [
            (name, x) for x, names in members(tree) if names[0] in first_names for name in names
        ]
    plain = _plain_storage()
    return {
        name: field._data.copy() if type(field._data) is plain else field.current(name).numpy()
        for name, field in rows
        if field.persistent
    }
