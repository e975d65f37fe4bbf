"""The buffer that holds a sparse batch."""

from collections.abc import Iterable, Mapping
from typing import Any

from nnkit.autograd.sparse import SparseBatch
from nnkit.autograd.tensor import Tensor
from nnkit.autograd.variable import Variable
from nnkit.core.conversion import snapshot
from nnkit.errors import DTypeError, ShapeError
from nnkit.fields.scalars import Scalar
from nnkit.fields.stateful import Stateful
from nnkit.interrupts import atomic
from nnkit.ops.bounds import checked_indices
from nnkit.ops.creation import full
from nnkit.ops.joining import concatenate


class SparseBuffer(Stateful, SparseBatch):
    """What `Buffer.of(batch)` gives: a `SparseBatch` that reads its current value at each use.

    Visitors see the buffers `indices` and `values`, and the scalar `size`, which cannot change.
    """

    _indices: Variable
    _values: Variable

    def __init__(self, indices: Variable, size: int, values: Variable) -> None:
        self.__dict__.update(_indices=indices, size=size, _values=values)

    @property
    def indices(self) -> Tensor:
        # A file or a visitor may have put anything there, and kernels check nothing.
        return checked_indices(self._indices, self.size, "the features", lowest=-1)

    @property
    def values(self) -> Tensor:
        return snapshot(self._values)

    @atomic()
    def assign(self, batch: SparseBatch) -> None:
        """Takes a batch of the same shape, with no more features to a sample than the first had."""
        if not isinstance(batch, SparseBatch):
            raise DTypeError(f"expected a SparseBatch for this buffer, got {type(batch).__name__}")
        *samples, room = self._indices.shape
        indices, values = batch.indices, batch.stored_values()
        if batch.shape != self.shape or indices.shape[-1] > room:
            raise ShapeError(
                f"expected a batch of shape {self.shape} with up to {room} features to a sample, "
                f"got shape {batch.shape} with {indices.shape[-1]}"
            )
        padding = (*samples, room - indices.shape[-1])
        # The values go first, since only they can be refused.
        for field, part, fill in ((self._values, values, 0), (self._indices, indices, -1)):
            field.assign(concatenate([part, full(padding, fill, part.dtype, part.device)], -1))

    def _members(self) -> Iterable[tuple[str, object]]:
        return [("indices", self._indices), ("values", self._values), ("size", self.size)]

    def _scalars(self) -> Mapping[str, Scalar[Any]]:
        return {"size": _Fixed(int, self.size)}

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "size":
            value = self._scalars()[name].admit(value, "the size of a sparse buffer")
        super().__setattr__(name, value)


class _Fixed(Scalar[int]):
    def admit(self, value: object, name: str) -> int:
        if value != getattr(self, "default", value):
            raise DTypeError(f"{name} is {self.default} here, and cannot become {value!r}")
        return super().admit(value, name)
