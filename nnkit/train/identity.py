"""Describes a run's model, data and start, so that no other run is resumed in its place."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any, TypeAlias

import numpy as np
import xxhash

from nnkit.autograd.sparse import SparseBatch
from nnkit.autograd.streams import is_seeded, rng
from nnkit.autograd.tensor import Tensor
from nnkit.fields.scalars import Scalar
from nnkit.fields.stateful import Stateful, contents
from nnkit.graph.primitives import Array
from nnkit.train.batches import Batches
from nnkit.train.sources import Batch, Source, spread
from nnkit.visitors.members import Tree
from nnkit.visitors.walk import walk

Identity: TypeAlias = dict[str, str]
Start: TypeAlias = dict[str, list[Any]]

RANDOM = "random"  # stands for a column that differs from one reading to the next
_MOST_BYTES, _PIECE_BYTES = 1 << 30, 1 << 20
_LITERALS = {bool, int, float, str, bytes}
_MODES = ("training", "statistics_frozen")


def of_model(model: Tree) -> Identity:
    """Classes, settings, shapes and dtypes."""
    found = {}
    for name, module in walk({"model": model}, of=Stateful):
        found[name] = type(module).__name__
        for key, value in {**vars(module), **module._initial_scalars}.items():
            if _is_setting(value) and key not in _MODES and not key.startswith("_"):
                found[f"{name}.{key}"] = repr(value)
    for name, field in walk({"model": model}):
        if field.persistent and not field.lazy:
            found[name] = f"{field.dtype}{list(field.shape)}"
    return found


def _is_setting(value: object) -> bool:
    if isinstance(value, tuple | list):
        return bool(value) and all(map(_is_setting, value))
    return isinstance(value, bool | int | float | str)


def of_data(batches: Batches, role: str) -> Identity:
    found = {f"the number of {role} samples": str(batches.size)}
    found[f"the {role} order"] = f"shuffled by seed {batches.seed}" if batches.shuffle else "plain"
    if is_ragged := batches._ragged is not None:
        found[f"the form of {role} batches"] = str(batches._ragged)
    digests = [digest for source in batches._sources for digest in _digests(source, is_ragged)]
    return found | {f"the hash of {role} column {n}": x for n, x in enumerate(digests)}


def is_random(identity: Identity, role: str, column: int) -> bool:
    return identity.get(f"the hash of {role} column {column}") == RANDOM


def of_start(model: Tree) -> Start:
    """The draw and the hash of each first value that a seed or a load chose, and the scalars."""
    rows = walk({"model": model})
    found = {name: [x.origin.draw, x.origin.digest()] for name, x in rows if x.origin}
    found |= {name: [None, repr(x)] for name, x in walk({"model": model}, of=Scalar)}
    if is_seeded():
        found["nn.seed"] = [None, str(rng.tolist()[0])]
    return found


def other_start(ours: Start, theirs: Start) -> str | None:
    """A build from another draw of `nn.rng`, as in a notebook's second run, counts as unseeded."""
    for name, (draw, value) in ours.items():
        their_draw, their_value = theirs.get(name, [None, None])
        if value != their_value and draw in (None, their_draw):
            return name
    return None


def difference(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str | None:
    for key in {**ours, **theirs}:
        here, there = ours.get(key, "absent"), theirs.get(key, "absent")
        if here != there and RANDOM not in (here, there):
            return f"{key!r:.200} is {there!r:.80} there, and {here!r:.80} here"
    return None


def _digests(source: Source, is_ragged: bool) -> list[str]:
    """One for each column: of all rows, or of evenly spaced ones where that would take long.

    Ragged items are hashed as they are given, since their batches depend on the batch size.
    """
    if source.by_item:
        read, arrays = (source.parts, _item_arrays) if is_ragged else (source.take, _arrays)
        first, second = (_hashed(map(read, source.sample()[:, None]), arrays) for _ in range(2))
        return [x if x == y else RANDOM for x, y in zip(first, second, strict=True)]
    row = max(sum(x.nbytes for x in _arrays(source.take(np.array([0])))), 1)
    positions, at_once = spread(len(source), _MOST_BYTES // row + 1), _PIECE_BYTES // row + 1
    starts = range(0, len(positions), at_once)
    return _hashed((source.take(positions[n : n + at_once]) for n in starts), _arrays)


def _hashed(batches: Iterable[Batch], arrays: Callable[[Any], Iterable[Array]]) -> list[str]:
    hashes: dict[int, Any] = {}
    for batch in batches:
        for number, column in enumerate(batch):
            digest = hashes.setdefault(number, xxhash.xxh3_64())
            for array in arrays(column):
                digest.update(f"{array.dtype}{array.shape}".encode())
                digest.update(
                    repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
                )
    return [digest.hexdigest() for digest in hashes.values()]


def _arrays(column: Any) -> Iterator[Array]:
    if isinstance(column, SparseBatch):
        column = column.indices, column.stored_values()
    if isinstance(column, tuple | dict):
        for part in contents(column):
            yield from _arrays(part)
    else:
        yield column.numpy() if isinstance(column, Tensor) else np.asarray(column)


def _item_arrays(root: Any) -> Iterator[Array]:
    """The numbers and text in an item, but nothing that may differ in another process.

    An object of an unknown class gives only the arrays among its public attributes, since the rest
    may be caches, or lead to the whole data set.
    """
    pending, seen = [root], {}  # it keeps them alive, so that no id comes twice
    while pending:
        item = pending.pop()
        if isinstance(item, np.ndarray) and item.dtype == object:
            item = item.tolist()
        if type(item) in _LITERALS or (type(item) is list and {*map(type, item)} <= _LITERALS):
            yield np.asarray(item)
        elif isinstance(item, PurePath):
            yield np.asarray(str(item))
        elif _is_array(item):
            yield from _arrays(item)
        elif id(item) not in seen and not isinstance(item, set | frozenset):  # those have no order
            seen[id(item)] = item
            attributes = getattr(item, "__dict__", {}).items()
            public = (x for key, x in attributes if key[0] != "_" and not hasattr(type(item), key))
            pending += contents(item) or filter(_is_array, public)


def _is_array(value: object) -> bool:
    return hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__")
