"""`Rows`: the gradient of a table of which only some rows were read."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from nnkit.autograd.conversion import cast
from nnkit.autograd.fusing import fused
from nnkit.autograd.ops.creation import blank
from nnkit.autograd.ops.gathering import add_rows
from nnkit.autograd.ops.logic import where

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor


class Rows(NamedTuple):
    """A matrix of `height` rows that is zero but for `values`, which are added at `indices`.

    An index of -1 marks an entry that stands for nothing, whatever its values.
    """

    indices: Tensor
    values: Tensor
    height: int

    def dense(self) -> Tensor:
        like = blank((self.height, self.values.shape[1]), self.values.device)
        return _scattered(self.indices, self.values, like)


@fused
def _scattered(indices: Tensor, values: Tensor, like: Tensor) -> Tensor:
    present = where(indices[:, None] < 0, 0, values)
    return cast(add_rows(present[None], indices, len(like))[0], values.dtype)
