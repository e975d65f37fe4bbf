"""Reads rows by position from arrays, sparse matrices, pandas objects and data sets."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from numbers import Real
from operator import getitem, itemgetter
from typing import Any, TypeAlias

import numpy as np

from nnkit.autograd.sparse import SparseBatch
from nnkit.autograd.streams import as_seed, derive_key
from nnkit.autograd.tensor import Tensor
from nnkit.errors import ArgumentError, DTypeError, Error, ShapeError
from nnkit.fields.stateful import children
from nnkit.graph.primitives import Array
from nnkit.ops.joining import pad, stack

Batch: TypeAlias = tuple[Any, ...]

_MOST_READ, _MOST_LISTED = 256, 16_384  # the items in a sample of a data set, and of a list


class Source:
    """`rows(positions)` gives a column of a batch, or if `by_item` a list of items to merge.

    It has slots alone, so a compiled function that reads its `Batches` does not hash the data.
    """

    __slots__ = ("by_item", "in_memory", "rows", "size")

    def __init__(
        self, rows: Callable[[Array], Any], size: int, in_memory: bool, by_item: bool = False
    ) -> None:
        self.rows, self.size, self.in_memory, self.by_item = rows, size, in_memory, by_item

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, position: int) -> Any:
        columns = _map_columns(itemgetter(0), self.take(np.array([position])))
        return columns[0] if len(columns) == 1 else columns

    def parts(self, positions: Array) -> Batch:
        """The rows of each part of a batch. Items that are tuples give several parts."""
        rows = self.rows(positions)
        return (
            _unzipped(rows, "the data") if self.by_item and isinstance(rows[0], tuple) else (rows,)
        )

    def take(self, positions: Array, first: int = 0) -> Batch:
        """The parts, with their items stacked. Errors number them from `first`."""
        if not self.by_item:
            return (self.rows(positions),)
        numbered = enumerate(self.parts(positions), first)
        return tuple(merged(items, f"part {n}", stacked) for n, items in numbered)

    def sample(self) -> Array:
        """As many positions as there is time to read one by one."""
        return spread(self.size, _MOST_LISTED if self.in_memory else _MOST_READ)


def spread(size: int, most: int) -> Array:
    return np.arange(size) if size <= most else np.linspace(0, size - 1, most, dtype=np.int64)


def as_sources(arrays: Sequence[Any], are_ragged: bool = False) -> tuple[Source, ...]:
    sources = tuple(_as_source(data, are_ragged) for data in arrays)
    sizes = [len(source) for source in sources]
    if len(set(sizes)) != 1 or not sizes[0]:
        raise ShapeError(
            f"expected arrays with the same number of samples, at least one; got lengths {sizes}"
        )
    return sources


def _as_source(data: Any, is_ragged: bool) -> Source:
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
    if is_ragged and isinstance(data, np.ndarray) and data.dtype == object:
        return Source(partial(_take_items, data), len(data), True, True)
    if isinstance(data, np.memmap):
        return Source(partial(getitem, np.asarray(data)), len(data), False)
    if isinstance(data, np.ndarray | Tensor | SparseBatch):
        return Source(partial(getitem, data), len(data), True)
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


def _take_sparse(matrix: Any, positions: Array) -> SparseBatch:
    rows = SparseBatch.from_scipy(matrix[positions])
    return _widened(rows, rows.indices.shape[-1])


def _widened(rows: SparseBatch, longest: int) -> SparseBatch:
    """The rows, padded to a power of two so that batches share a few traces."""
    spare = (1 << max(longest - 1, 0).bit_length()) - rows.indices.shape[-1]
    widths = [(0, 0)] * (rows.indices.ndim - 1) + [(0, spare)]
    return SparseBatch(
        pad(rows.indices, widths, value=-1), rows.size, pad(rows.stored_values(), widths)
    )


def _take_items(dataset: Any, positions: Array) -> list[Any]:
    return [dataset[position] for position in positions.tolist()]


def merged(items: Sequence[Any], name: str, merge: Callable[..., Any], fill: Any = None) -> Any:
    """The items' tuples and dicts, with `merge(items, name, fill)` for each column in them.

    `fill` is one value for all columns, or is nested as the items are.
    """
    first = items[0]
    if isinstance(first, tuple):
        columns = _unzipped(items, name)
        fills = fill if isinstance(fill, tuple) else (fill,) * len(columns)
        if len(fills) == len(columns):
            return tuple(merged(x, f"{name}[{n}]", merge, fills[n]) for n, x in enumerate(columns))
    elif isinstance(first, Mapping):
        by_key = fill if isinstance(fill, dict) else dict.fromkeys(first, fill)
        if not isinstance(fill, tuple) and all(key in first for key in by_key):
            return {
                key: merged([x[key] for x in items], f"{name}[{key!r}]", merge, by_key.get(key))
                for key in first
            }
    elif not isinstance(fill, tuple | dict):
        return merge(items, name, fill)
    wanted = "a number"
    if isinstance(first, tuple):
        wanted += f" or a tuple of {len(first)}"
    elif isinstance(first, Mapping):
        wanted += f" or a dict with keys among {[*first]}"
    raise ArgumentError(f"expected the pad value of {name} to be {wanted}, got {fill}")


def _unzipped(items: Sequence[Any], name: str) -> Batch:
    if len(lengths := set(map(len, items))) > 1:
        raise ShapeError(
            f"expected the tuples in {name} to have one length, got {min(lengths)} and "
            f"{max(lengths)}; a tuple holds an item's parts, so make a sequence a list"
        )
    return tuple(zip(*items, strict=True))


def stacked(items: Sequence[Any], name: str, fill: None = None) -> Any:
    first = items[0]
    if isinstance(first, SparseBatch):
        longest = max(item.indices.shape[-1] for item in items)
        rows = [_widened(item, longest) for item in items]
        values = stack([row.stored_values() for row in rows])
        return SparseBatch(stack([row.indices for row in rows]), first.size, values)
    try:
        shapes = {np.shape(item) for item in items}
    except Error:
        raise
    except ValueError:
        raise _ragged(name, "lists of unequal lengths within an item") from None
    if len(shapes) > 1:
        raise _ragged(name, f"{min(shapes)} and {max(shapes)}")
    return stack(items) if isinstance(first, Tensor) else np.stack(items)


def require_rectangular(sources: Sequence[Source]) -> None:
    """Ragged rows pass through a batch as an array of objects, which no compiled function takes."""
    for number, source in enumerate(sources):
        rows = None if source.by_item else source.rows(np.array([0]))
        if isinstance(rows, np.ndarray) and rows.dtype == object:
            stacked(source.rows(source.sample()), f"array {number}")


def _ragged(name: str, found: str) -> ShapeError:
    return ShapeError(
        f"expected the items of {name} to have one shape, got {found}; give Batches a value to pad "
        "numbers with, such as pad=0, or else collate="
    )


def _map_columns(function: Callable[[Any], Any], part: Any) -> Any:
    """Applies `function` to each array in the nested tuples and dicts of a batch."""
    if not isinstance(part, tuple | dict):
        return function(part)
    mapped = {key: _map_columns(function, child) for key, child in children(part)}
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
        return source.rows(positions)
    rows = partial(_take_among, source, positions)
    return Source(rows, len(positions), source.in_memory, source.by_item)


def _take_among(source: Source, subset: Array, positions: Array) -> Any:
    return source.rows(subset[positions])
