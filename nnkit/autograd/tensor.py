"""`Tensor`: storage from `TensorBase`, with the operations as methods and operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from nnkit.autograd import backward, operands
from nnkit.autograd.base import TensorBase
from nnkit.autograd.dispatch import read
from nnkit.autograd.operands import TensorLike
from nnkit.autograd.ops import elementwise, indexing, products, reductions, shapes
from nnkit.errors import DTypeError


def _reflected(
    op: Callable[[TensorLike, TensorLike], Tensor],
) -> Callable[[Tensor, TensorLike], Tensor]:
    return lambda self, other: op(other, self)


def _is_incomparable(value: object) -> bool:
    """Python itself answers for these, so that `None in [tensor]` works."""
    return value is None or isinstance(value, str)


class Tensor(TensorBase):
    """An array that no operation changes, and that can record gradients. See `nn.tensor`."""

    __slots__ = ()
    __array_priority__ = 1000  # makes `array * tensor` call `__rmul__`

    backward = backward.backward
    to = astype = operands.to

    __add__, __radd__ = elementwise.add, _reflected(elementwise.add)
    __sub__, __rsub__ = elementwise.subtract, _reflected(elementwise.subtract)
    __mul__, __rmul__ = elementwise.multiply, _reflected(elementwise.multiply)
    __truediv__, __rtruediv__ = elementwise.divide, _reflected(elementwise.divide)
    __pow__, __rpow__ = elementwise.power, _reflected(elementwise.power)
    __matmul__, __rmatmul__ = products.matmul, _reflected(products.matmul)
    __and__ = __rand__ = elementwise.bitwise_and
    __or__ = __ror__ = elementwise.bitwise_or
    __xor__ = __rxor__ = elementwise.bitwise_xor
    __lt__, __gt__ = elementwise.less, _reflected(elementwise.less)
    __le__, __ge__ = elementwise.less_equal, _reflected(elementwise.less_equal)
    __rshift__ = elementwise.right_shift
    __neg__ = elementwise.negative
    __invert__ = elementwise.invert
    __abs__ = abs = elementwise.abs
    __getitem__ = indexing.index

    clip = elementwise.clip
    exp = elementwise.exp
    log = elementwise.log
    sqrt = elementwise.sqrt
    tanh = elementwise.tanh

    all = reductions.all
    any = reductions.any
    argmax = reductions.argmax
    argmin = reductions.argmin
    max = reductions.max
    mean = reductions.mean
    min = reductions.min
    sum = reductions.sum

    broadcast_to = shapes.broadcast_to
    expand_dims = shapes.expand_dims
    flatten = shapes.flatten
    permute = shapes.permute
    reshape = shapes.reshape
    squeeze = shapes.squeeze
    swapaxes = shapes.swapaxes
    transpose = shapes.transpose

    @property
    def T(self) -> Tensor:
        """The axes in reverse order."""
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        """The last two axes exchanged."""
        return self.swapaxes(-1, -2)

    def detach(self) -> Tensor:
        """The current values, with no gradient flowing back."""
        return Tensor(read(self))

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return NotImplemented if _is_incomparable(other) else elementwise.equal(self, other)

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        return NotImplemented if _is_incomparable(other) else elementwise.not_equal(self, other)

    __hash__ = TensorBase.__hash__

    def __iter__(self) -> Iterator[Tensor]:
        rows = operands.snapshot(self)
        return (rows[position] for position in range(len(rows)))

    def __setitem__(self, key: object, values: object) -> NoReturn:
        raise DTypeError(
            "tensors are values and cannot be changed in place; build a new one with nn.where, "
            "and give it to a field with field.assign(value)"
        )

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        twin = self.detach()
        twin._tracked = self._tracked and self._source is None
        return twin


TensorBase.wrap = Tensor
