"""Checks indices before they are used. CuPy would wrap them around, and kernels check nothing."""

from __future__ import annotations

from math import inf
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from nnkit.core.composite import composite
from nnkit.core.conversion import cast
from nnkit.core.dispatch import check
from nnkit.errors import DTypeError, OutOfRangeError
from nnkit.graph.dtypes import INT64, UINT64

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor


def out_of_range(value: int, size: int, place: str) -> OutOfRangeError:
    return OutOfRangeError(f"index {value} is out of range for {place}, of size {size}")


@composite
def _all_within(indices: Tensor, low: int, high: int) -> Tensor:
    return ((indices >= low) & (indices < high)).all()


@composite(threshold=inf)
def checked_indices(indices: Tensor, size: int, place: str, lowest: int | None = None) -> Tensor:
    """The indices as int64. They may be from `lowest`, which is `-size` unless given."""
    if indices.dtype.kind not in "iu":
        raise DTypeError(f"expected integers as indices for {place}, got {indices.dtype}")
    least = -size if lowest is None else lowest
    least = 0 if indices.dtype == UINT64 else least  # the largest turn negative in int64

    def failure(values: NDArray[Any]) -> OutOfRangeError:
        return out_of_range(values[(values < least) | (values >= size)][0], size, place)

    wide = cast(indices, INT64)
    check(_all_within(wide, least, size), failure, indices)
    return wide.detach()
