"""`RowSparseGradient`: the gradient of a table of which only some rows were read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from nnkit.core.conversion import cast, widen
from nnkit.graph.dtypes import INT64
from nnkit.graph.sizes import minimum
from nnkit.ops.creation import arange, full
from nnkit.ops.gathering import add_rows, put_rows, take_rows
from nnkit.ops.joining import concatenate
from nnkit.ops.logic import where
from nnkit.ops.ordering import by_packed_keys

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor


class RowSparseGradient(NamedTuple):
    """A matrix of `height` rows that is zero but for `values`, which are added at `indices`.

    An index of -1 marks an empty entry, whose values are zeros.
    """

    indices: Tensor
    values: Tensor
    height: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, self.values.shape[1]

    @classmethod
    def joined(cls, parts: Sequence[RowSparseGradient]) -> RowSparseGradient:
        """Their sum. It has no more entries than the matrix has rows, unless a lone part had."""
        if len(parts) == 1:
            return parts[0]
        indices, values, heights = zip(*parts, strict=True)
        rows = cls(concatenate(indices), concatenate([widen(x) for x in values]), heights[0])
        return rows.merged() if rows.indices.size > rows.height else rows

    def dense(self) -> Tensor:
        total = add_rows(self.values[None], self.indices, self.height)
        return cast(total[0], self.values.dtype)

    def merged(self) -> RowSparseGradient:
        """The same matrix in float32 or wider: empty entries, then each index once, rising.

        The number of entries does not depend on the indices, so this compiles.
        """
        count, device = self.indices.size, self.indices.device
        if count < 2:
            return self._replace(values=widen(self.values))
        bits, length = count.bit_length(), minimum(count, self.height + 1)
        order = by_packed_keys((self.indices << bits) | arange(count, device=device), count, bits)
        rising = take_rows(self.indices[None, :, None], order)[0, :, 0]
        ranks = (rising != concatenate([rising[:1], rising[:-1]])).cumsum(0)
        places = (ranks + (length - 1 - ranks[-1]))[None, :, None]
        places = put_rows(places, order, places)[0, :, 0]  # of each entry where it stands now
        empty = full((1, length, 1), -1, INT64, device)
        indices = put_rows(empty, places, self.indices[None, :, None])[0, :, 0]
        return RowSparseGradient(
            indices, add_rows(self.values[None], places, length)[0], self.height
        )

    def without(self, index: int) -> RowSparseGradient:
        dropped = self.indices == index
        indices, values = where(dropped, -1, self.indices), where(dropped[:, None], 0, self.values)
        return RowSparseGradient(indices, values, self.height)
