"""Reads rows by position from arrays, sparse matrices, pandas objects and data sets."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from numbers import Real
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from nnkit.autograd.sparse import SparseBatch
from nnkit.autograd.streams import as_seed, derive_key
from nnkit.autograd.tensor import Tensor
from nnkit.errors import ArgumentError, DTypeError, ShapeError
from nnkit.fields.stateful import children
from nnkit.graph.primitives import Array
from nnkit.ops.joining import pad, stack

Batch: TypeAlias = tuple[Any, ...]


class Source:
    """`take(positions)` gives a part of a batch: one column, or those of a data set's tuples.

    It has slots alone, so a compiled function that reads its `Batches` does not hash the data.
    """

    __slots__ = ("by_item", "in_memory", "size", "take")

    def __init__(
        self, take: Callable[[Array], Batch], size: int, in_memory: bool, by_item: bool = False
    ) -> None:
        self.take, self.size, self.in_memory, self.by_item = take, size, in_memory, by_item

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, position: int) -> Any:
        columns = map_columns(itemgetter(0), self.take(np.array([position])))
        return columns[0] if len(columns) == 1 else columns


def as_sources(arrays: Sequence[Any]) -> tuple[Source, ...]:
    sources = tuple(map(_as_source, arrays))
    sizes = [len(source) for source in sources]
    if len(set(sizes)) != 1 or not sizes[0]:
        raise ShapeError(
            f"expected arrays with the same number of samples, at least one; got lengths {sizes}"
        )
    return sources


def _as_source(data: Any) -> Source:
    if isinstance(data, Source):
        return data
    if isinstance(data, Tensor):
        data = data.detach()
    elif hasattr(data, "to_numpy"):  # pandas would index by label
        data = _numbers_of(data)
    elif hasattr(data, "tocsr"):
        return Source(partial(_take_sparse, data.tocsr()), data.shape[0], True)
    is_indexable = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if not is_indexable or isinstance(data, str | dict) or getattr(data, "shape", None) == ():
        raise DTypeError(
            "expected arrays, or a data set with __len__ and __getitem__, each as its own "
            f"argument; got {type(data).__name__}"
        )
    if isinstance(data, np.memmap):
        return Source(partial(_take_rows, np.asarray(data)), len(data), False)
    if isinstance(data, np.ndarray | Tensor | SparseBatch):
        return Source(partial(_take_rows, data), len(data), True)
    return Source(partial(_take_items, data), len(data), isinstance(data, list | tuple), True)


def _numbers_of(table: Any) -> Array:
    values = np.asarray(table.to_numpy())
    if values.dtype != object:
        return values
    kinds = {getattr(x, "kind", "O") for x in (table.dtypes if values.ndim == 2 else [table.dtype])}
    if "f" not in kinds or "O" in kinds:
        with suppress(ValueError):  # rows of unequal lengths
            if (unboxed := np.array(values.tolist())).dtype.kind in "biuf":
                return unboxed  # such as nullable integers, or a column of vectors
    return table.to_numpy(np.float64, na_value=np.nan) if kinds <= set("biuf") else values


def _take_rows(array: Any, positions: Array) -> Batch:
    return (array[positions],)


def _take_sparse(matrix: Any, positions: Array) -> Batch:
    rows = SparseBatch.from_scipy(matrix[positions])
    return (_widened(rows, rows.indices.shape[-1]),)


def _widened(rows: SparseBatch, longest: int) -> SparseBatch:
    """The rows, padded to a power of two so that batches share a few traces."""
    spare = (1 << max(longest - 1, 0).bit_length()) - rows.indices.shape[-1]
    widths = [(0, 0)] * (rows.indices.ndim - 1) + [(0, spare)]
    return SparseBatch(
        pad(rows.indices, widths, value=-1), rows.size, pad(rows.stored_values(), widths)
    )


def _take_items(dataset: Any, positions: Array) -> Batch:
    columns = _stacked([dataset[position] for position in positions.tolist()])
    return columns if isinstance(columns, tuple) else (columns,)


def _stacked(items: Sequence[Any]) -> Any:
    first = items[0]
    if isinstance(first, tuple):
        return tuple(map(_stacked, zip(*items, strict=True)))
    if isinstance(first, Mapping):
        return {key: _stacked([item[key] for item in items]) for key in first}
    if isinstance(first, SparseBatch):
        longest = max(item.indices.shape[-1] for item in items)
        rows = [_widened(item, longest) for item in items]
        values = stack([row.stored_values() for row in rows])
        return SparseBatch(stack([row.indices for row in rows]), first.size, values)
    if len(shapes := {np.shape(item) for item in items}) > 1:
        raise ShapeError(
            f"expected the samples of a batch to have one shape, got {min(shapes)} and "
            f"{max(shapes)}; pad them in the data set"
        )
    return stack(items) if isinstance(first, Tensor) else np.stack(items)


def map_columns(function: Callable[[Any], Any], part: Any) -> Any:
    """Applies `function` to each array in the nested tuples and dicts of a batch."""
    if not isinstance(part, tuple | dict):
        return function(part)
    mapped = {key: map_columns(function, child) for key, child in children(part)}
    return mapped if isinstance(part, dict) else tuple(mapped.values())


def shuffled(size: int, seed: int, name: str) -> Array:
    return np.random.default_rng(derive_key(seed, name)).permutation(size)


def split(*arrays: Any, fraction: float, seed: int = 0) -> tuple[Batch, Batch]:
    """Holds out `fraction` of the samples, chosen by `seed`. Returns the rest, and then those.

    Each has one entry for each of `arrays`, with the samples in their first order. Arrays in memory
    are copied; a memory map or a data set gives an indexable view that reads nothing yet.
    """
    sources = as_sources(arrays)
    size = len(sources[0])
    held = round(fraction * size) if isinstance(fraction, Real) and 0 < fraction < 1 else 0
    if not 0 < held < size:
        raise ArgumentError(
            f"expected a fraction that leaves some of the {size} samples on each side, "
            f"got {fraction!r}"
        )
    order = shuffled(size, as_seed(seed), "split")
    rest, chosen = np.sort(order[held:]), np.sort(order[:held])
    return tuple(_subset(x, rest) for x in sources), tuple(_subset(x, chosen) for x in sources)


def _subset(source: Source, positions: Array) -> Any:
    if source.in_memory and not source.by_item:
        return source.take(positions)[0]
    take = partial(_take_among, source, positions)
    return Source(take, len(positions), source.in_memory, source.by_item)


def _take_among(source: Source, subset: Array, positions: Array) -> Batch:
    return source.take(subset[positions])
