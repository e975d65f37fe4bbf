"""Makes batches of ragged items: by padding them, or by a collate function."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import zip_longest
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnkit.autograd.sparse import SparseBatch
from nnkit.autograd.streams import rng
from nnkit.autograd.tensor import Tensor
from nnkit.backends.narrowing import narrowed
from nnkit.errors import ArgumentError, DTypeError, PrecisionError, ShapeError
from nnkit.graph.dtypes import FLOAT64, DType, as_dtype, is_supported, promote
from nnkit.graph.primitives import Array, Shape
from nnkit.ops.creation import tensor
from nnkit.train.savepoints import restoring
from nnkit.train.sources import Batch, Source, merged, stacked

Fill: TypeAlias = "float | np.generic | tuple[Fill, ...] | Mapping[Any, Fill] | None"


class Collation:
    """Calls `collate` on the items. Like a `Source`, it has slots alone."""

    __slots__ = ("_collate", "_sources")

    def __init__(self, sources: Sequence[Source], collate: Callable[[list[Any]], Any]) -> None:
        if not callable(collate):
            raise DTypeError(f"expected a function collate(items), got {type(collate).__name__}")
        self._sources, self._collate = sources, collate

    def __str__(self) -> str:
        return "collated"

    def take(self, positions: Array) -> Batch:
        columns = [source.rows(positions) for source in self._sources]
        items = [tuple(rows[n] for rows in columns) for n in range(len(positions))]
        batch = self._collate(items if len(columns) > 1 else [item for (item,) in items])
        if batch is None:
            raise DTypeError("expected collate(items) to return the batch, got None")
        return tuple(batch) if isinstance(batch, tuple) else (batch,)


class _Spec(NamedTuple):
    """What a column is like in every batch. `shape` is that of one example, with a batch axis."""

    dtype: DType
    shape: Shape
    device: str | None  # None for an array
    is_guess: bool  # all items so far were empty


class Padding:
    """Pads each axis of the items at its end. Like a `Source`, it has slots alone.

    Each column's spec is settled beforehand, so that it does not depend on a batch's items.
    """

    __slots__ = ("_fills", "_sources", "_specs")

    def __init__(self, sources: Sequence[Source], pad: Fill) -> None:
        self._sources, pad = sources, _as_fill(pad)
        self._specs: dict[str, _Spec] = {}
        with restoring(rng):  # a data set may draw
            counts = [len(source.parts(np.array([0]))) for source in sources]
            self._fills = pad if isinstance(pad, tuple) else (pad,) * sum(counts)
            if len(self._fills) != sum(counts):
                raise ArgumentError(
                    f"expected pad to have a value for each of a batch's {sum(counts)} parts, got "
                    f"{pad}; write None for a part that is not padded"
                )
            for number, source in enumerate(sources):
                if source.by_item:
                    self._survey(source, sum(counts[:number]))

    def __str__(self) -> str:
        return f"padded with {self._fills}"

    def take(self, positions: Array) -> Batch:
        batch: Batch = ()
        for source in self._sources:
            parts = source.parts(positions)
            batch += self._merged(parts, len(batch), self._padded) if source.by_item else parts
        return batch

    def _merged(self, parts: Batch, first: int, merge: Callable[..., Any]) -> Batch:
        numbered = enumerate(parts, first)
        return tuple(merged(items, f"part {n}", merge, self._fills[n]) for n, items in numbered)

    def _survey(self, source: Source, first: int) -> None:
        """Items that are slow to read are read only until each column has shown its dtype."""
        known, positions = len(self._specs), source.sample()
        for some in [positions] if source.in_memory else positions[:, None]:
            self._merged(source.parts(some), first, self._note)
            if not any(spec.is_guess for spec in [*self._specs.values()][known:]):
                break

    def _note(self, items: Sequence[Any], name: str, fill: Any) -> None:
        if fill is None or isinstance(items[0], SparseBatch):  # which has padding of its own
            return
        device = next((x.device for x in items if isinstance(x, Tensor)), None)
        for index, block in _blocks(items):
            if not is_supported(block.dtype):
                return
            is_untyped = not block.size and block.dtype == FLOAT64  # NumPy's for an empty list
            dtype = as_dtype((np.asarray(fill) if is_untyped else block).dtype)
            spec, extent = self._specs.get(name), _extent(index, block)
            if spec is None or (spec.is_guess and (block.size or len(extent) > len(spec.shape))):
                self._specs[name] = _Spec(dtype, extent, device, not block.size)
            elif block.size and dtype != spec.dtype:
                self._specs[name] = spec._replace(dtype=promote(spec.dtype, dtype))

    def _padded(self, items: Sequence[Any], name: str, fill: Any) -> Any:
        if name not in self._specs:
            return stacked(items, name)
        spec, blocks = self._specs[name], [*_blocks(items)]
        extents = [_extent(index, block) for index, block in blocks]
        for extent in extents:
            is_short = len(extent) < len(spec.shape) and all(extent)  # `[]` fits any rank
            if is_short or len(extent) > len(spec.shape):
                raise ShapeError(
                    f"expected every item of {name} to have {len(spec.shape) - 1} axes, got one "
                    f"with {len(extent) - 1}; reshape it in the data set"
                )
        shape = tuple(map(max, zip_longest(*extents, fillvalue=0)))
        batch = np.empty(shape + spec.shape[len(shape) :], spec.dtype)
        if sum(block.size for _, block in blocks) < prod(shape):
            batch[...] = _converted(np.asarray(fill), spec.dtype, f"the pad value of {name}", name)
        for index, block in blocks:
            if block.size:
                corner = tuple(map(slice, block.shape))
                batch[index + corner] = _converted(block, spec.dtype, f"an item of {name}", name)
        return batch if spec.device is None else tensor(batch, device=spec.device)


def _as_fill(pad: Any) -> Any:
    """The fills as Python numbers, with the keys in order, so that equal ones print alike."""
    if isinstance(pad, tuple):
        return tuple(map(_as_fill, pad))
    if isinstance(pad, Mapping):
        return {key: _as_fill(pad[key]) for key in sorted(pad, key=repr)}
    if pad is None:
        return None
    if isinstance(pad, int | float | np.generic) and is_supported(np.asarray(pad).dtype):
        return np.asarray(pad).item()
    raise DTypeError(
        f"expected pad to be a number, or a tuple or dict of numbers and None; got {pad!r:.80}"
    )


def _blocks(items: Sequence[Any], at: Shape = ()) -> Iterator[tuple[Shape, Array]]:
    """The rectangular pieces of nested lists, each with its index."""
    for number, item in enumerate(items):
        try:
            block = item.numpy() if isinstance(item, Tensor) else np.asarray(item)
        except ValueError:
            if not isinstance(item, list):
                raise
            yield from _blocks(item, (*at, number))
        else:
            yield (*at, number), block


def _extent(index: Shape, block: Array) -> Shape:
    """The least shape of a batch that holds the block."""
    return *(n + 1 for n in index), *block.shape


def _converted(values: Array, dtype: DType, what: str, name: str) -> Array:
    if values.dtype == dtype:
        return values
    if not is_supported(values.dtype):
        raise DTypeError(f"expected {what} to hold numbers, got {values.tolist()!r:.80}")
    try:
        return narrowed(values, dtype, what)
    except PrecisionError as error:
        raise PrecisionError(f"{error} for all items of {name}") from None
