"""The store that a backward pass returns."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from nnkit.core.conversion import cast, snapshot, widen
from nnkit.core.modes import modes
from nnkit.core.promotion import TensorLike, as_array_like, as_tensor
from nnkit.errors import CompileError, DTypeError, MissingGradientError, ShapeError
from nnkit.graph.dtypes import FLOAT32, FLOAT64
from nnkit.ops.creation import zeros
from nnkit.ops.row_sparse import RowSparseGradient

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor

Stored: TypeAlias = "Tensor | RowSparseGradient"


class Gradients(MutableMapping["Tensor", "Tensor"]):
    """Maps a tensor, by identity, to its gradient. Iterates in the order of insertion.

    A sparse gradient is stored by its rows. Looking it up gives the dense tensor all the same.
    """

    __slots__ = ("_entries", "_made_in")
    __array_priority__ = 1000

    def __init__(
        self, entries: Iterable[tuple[Tensor, TensorLike | RowSparseGradient]] = ()
    ) -> None:
        self._entries: dict[int, tuple[Tensor, Stored]] = {}
        self._made_in = modes.trace and weakref.ref(modes.trace)
        for tensor, gradient in entries:
            self[tensor] = gradient

    @classmethod
    def of_checked(cls, entries: Iterable[tuple[Tensor, Stored]]) -> Gradients:
        """From gradients that are known to be values of the right shapes."""
        gradients = cls()
        gradients._entries = {id(entry[0]): entry for entry in entries}
        return gradients

    def __getitem__(self, tensor: Tensor) -> Tensor:
        return dense(self.stored(tensor))

    def stored(self, tensor: Tensor) -> Stored:
        """The gradient as it is kept: a tensor, or `RowSparseGradient` if it is sparse."""
        if id(tensor) not in self._entries:
            raise MissingGradientError(
                "this tensor has no gradient here: it is frozen, it took no part in the loss, or "
                "it is an intermediate result (for those, use nn.grad)"
            )
        return self._entries[id(tensor)][1]

    def stored_items(self) -> list[tuple[Tensor, Stored]]:
        return list(self._entries.values())

    def __setitem__(self, tensor: Tensor, gradient: TensorLike | RowSparseGradient) -> None:
        self._require_changeable()
        if not isinstance(gradient, RowSparseGradient):
            gradient = snapshot(as_tensor(gradient, like=tensor))
        if gradient.shape != tensor.shape:
            raise ShapeError(f"expected a gradient of shape {tensor.shape}, got {gradient.shape}")
        self._entries[id(tensor)] = tensor, gradient

    def __delitem__(self, tensor: Tensor) -> None:
        self._require_changeable()
        self.stored(tensor)
        del self._entries[id(tensor)]

    def update(self, other: Any = (), /) -> None:
        pairs: Any = other.stored_items() if isinstance(other, Gradients) else other
        super().update(pairs)

    def _require_changeable(self) -> None:
        if modes.trace is not None and self._made_in != weakref.ref(modes.trace):
            raise CompileError(
                "a compiled function cannot change Gradients from outside it, because later calls "
                "run no Python; return `total + loss.backward()` instead"
            )

    def __contains__(self, tensor: object) -> bool:
        return id(tensor) in self._entries

    def __iter__(self) -> Iterator[Tensor]:
        return (tensor for tensor, _ in self._entries.values())

    def __len__(self) -> int:
        return len(self._entries)

    def __reduce__(self) -> tuple[object, ...]:
        return Gradients, (self.stored_items(),)  # copies have identities of their own

    def __repr__(self) -> str:
        return f"Gradients(for {len(self)} tensors)"

    def __add__(self, other: Gradients) -> Gradients:
        """Sums are float32 or wider, so that accumulating 16-bit gradients loses nothing."""
        if not isinstance(other, Gradients):
            return NotImplemented
        total = Gradients(self.stored_items())
        for tensor, gradient in other.stored_items():
            total[tensor] = _sum(total.stored(tensor), gradient) if tensor in total else gradient
        return total

    def __mul__(self, factor: TensorLike) -> Gradients:
        return self._scaled(operator.mul, factor)

    __rmul__ = __mul__

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        raise DTypeError("expected a tensor, got Gradients; to scale them, write grads * factor")

    def __truediv__(self, divisor: TensorLike) -> Gradients:
        return self._scaled(operator.truediv, divisor)

    def _scaled(self, scale: Callable[[Tensor, Any], Tensor], factor: TensorLike) -> Gradients:
        def scaled(gradient: Stored) -> Stored:
            if isinstance(gradient, RowSparseGradient) and not as_array_like(factor).shape:
                return gradient._replace(values=scale(gradient.values, factor))
            return scale(dense(gradient), factor)

        return Gradients((tensor, scaled(gradient)) for tensor, gradient in self.stored_items())

    def norm(self) -> Tensor:
        """The Euclidean norm of all the gradients together."""
        gradients = [
            x.merged().values if isinstance(x, RowSparseGradient) else x
            for _, x in self.stored_items()
        ]
        total = zeros((), FLOAT64, gradients[0].device if gradients else None)
        for gradient in gradients:
            total = total + sum_of_squares(gradient).to(total.device)
        double = any(gradient.dtype == FLOAT64 for gradient in gradients)
        return cast(total.sqrt(), FLOAT64 if double else FLOAT32)


def dense(gradient: Stored) -> Tensor:
    return gradient.dense() if isinstance(gradient, RowSparseGradient) else gradient


def sum_of_squares(gradient: Tensor) -> Tensor:
    wide = cast(gradient, FLOAT64)  # a float32 square overflows from 2e19
    return (wide * wide).sum()


def _sum(first: Stored, second: Stored) -> Stored:
    if isinstance(first, RowSparseGradient) and isinstance(second, RowSparseGradient):
        return RowSparseGradient.joined([first, second])
    return widen(dense(first)) + dense(second)
