"""`Tensor`: storage from `TensorBase`, with the operations as methods and operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Never, NoReturn

from nnkit.autograd import backward, dlpack, einops_backend
from nnkit.backends.sharing import is_foreign
from nnkit.core import conversion
from nnkit.core.dispatch import read
from nnkit.core.promotion import TensorLike
from nnkit.core.storage import TensorBase
from nnkit.core.views import copied
from nnkit.errors import DTypeError, hints, spellings
from nnkit.interrupts import imported
from nnkit.ops import (
    arithmetic,
    elementary,
    gathering,
    indexing,
    joining,
    logic,
    ordering,
    products,
    reductions,
    repeating,
    segments,
    shapes,
)


def _reflected(
    op: Callable[[TensorLike, TensorLike], Tensor],
) -> Callable[[Tensor, TensorLike], Tensor]:
    return lambda self, other: op(other, self)


def _is_incomparable(value: object) -> bool:
    """Python itself answers for these, so that `None in [tensor]` works."""
    return value is None or isinstance(value, str)


@hints.lacking(spellings.TENSOR)
@hints.lacking(spellings.TENSOR_SLOTS, reserved=True)
class Tensor(TensorBase):
    """An array that no operation changes, and that can record gradients. See `nn.tensor`."""

    __slots__ = ()
    __array_priority__ = 1000  # makes `array * tensor` call `__rmul__`

    def __init__(self, *arguments: Never, **options: Never) -> None:
        raise DTypeError(
            "nn.Tensor is only the type; write nn.tensor(data, dtype) for given values, "
            "or nn.zeros(shape)"
        )

    backward = backward.backward
    to = astype = conversion.to
    __dlpack__ = dlpack.export
    __dlpack_device__ = dlpack.export_device

    __add__, __radd__ = arithmetic.add, _reflected(arithmetic.add)
    __sub__, __rsub__ = arithmetic.subtract, _reflected(arithmetic.subtract)
    __mul__, __rmul__ = arithmetic.multiply, _reflected(arithmetic.multiply)
    __truediv__, __rtruediv__ = arithmetic.divide, _reflected(arithmetic.divide)
    __floordiv__, __rfloordiv__ = arithmetic.floor_divide, _reflected(arithmetic.floor_divide)
    __mod__, __rmod__ = arithmetic.remainder, _reflected(arithmetic.remainder)
    __pow__, __rpow__ = arithmetic.power, _reflected(arithmetic.power)
    __matmul__, __rmatmul__ = products.matmul, _reflected(products.matmul)
    __neg__ = arithmetic.negative
    __pos__ = conversion.snapshot
    __abs__ = arithmetic.abs

    __and__ = __rand__ = logic.bitwise_and
    __or__ = __ror__ = logic.bitwise_or
    __xor__ = __rxor__ = logic.bitwise_xor
    __invert__ = logic.invert
    __lshift__, __rshift__ = logic.left_shift, logic.right_shift
    __lt__, __gt__ = logic.less, logic.greater
    __le__, __ge__ = logic.less_equal, logic.greater_equal

    __getitem__ = indexing.index
    index_assign = indexing.index_assign
    take_along_axis = gathering.take_along_axis
    scatter_add = gathering.scatter_add
    index_add = segments.index_add
    bincount = segments.bincount
    outer = products.outer

    abs = arithmetic.abs
    ceil = arithmetic.ceil
    clip = arithmetic.clip
    floor = arithmetic.floor
    reciprocal = arithmetic.reciprocal
    round = arithmetic.round
    sign = arithmetic.sign
    square = arithmetic.square
    trunc = arithmetic.trunc

    arccos = elementary.arccos
    arccosh = elementary.arccosh
    arcsin = elementary.arcsin
    arcsinh = elementary.arcsinh
    arctan = elementary.arctan
    arctanh = elementary.arctanh
    cos = elementary.cos
    cosh = elementary.cosh
    digamma = elementary.digamma
    erf = elementary.erf
    exp = elementary.exp
    expm1 = elementary.expm1
    lgamma = elementary.lgamma
    log = elementary.log
    log1p = elementary.log1p
    log2 = elementary.log2
    log10 = elementary.log10
    nan_to_num = elementary.nan_to_num
    rsqrt = elementary.rsqrt
    sigmoid = elementary.sigmoid
    sin = elementary.sin
    sinh = elementary.sinh
    sqrt = elementary.sqrt
    tan = elementary.tan
    tanh = elementary.tanh

    isfinite = logic.isfinite
    isinf = logic.isinf
    isnan = logic.isnan

    all = reductions.all
    any = reductions.any
    argmax = reductions.argmax
    argmin = reductions.argmin
    logsumexp = reductions.logsumexp
    max = reductions.max
    mean = reductions.mean
    min = reductions.min
    norm = reductions.norm
    prod = reductions.prod
    std = reductions.std
    sum = reductions.sum
    var = reductions.var

    argsort = ordering.argsort
    cumprod = ordering.cumprod
    cumsum = ordering.cumsum
    sort = ordering.sort
    topk = ordering.topk

    broadcast_to = shapes.broadcast_to
    expand_dims = shapes.expand_dims
    flatten = shapes.flatten
    flip = shapes.flip
    moveaxis = shapes.moveaxis
    permute = shapes.permute
    reshape = shapes.reshape
    squeeze = shapes.squeeze
    swapaxes = shapes.swapaxes
    transpose = shapes.transpose

    chunks = joining.chunks
    pad = joining.pad
    roll = joining.roll
    split = joining.split

    diag = repeating.diag
    diagonal = repeating.diagonal
    tile = repeating.tile
    tril = repeating.tril
    triu = repeating.triu
    repeat = repeating.repeat_method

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
        return Tensor.wrap(read(self))

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        """nnkit's ops under the names of the Python array API standard."""
        return imported("nnkit.autograd.array_api").namespace(api_version)

    def to_device(self, device: str, /, *, stream: None = None) -> Tensor:
        """`to(device)`, as the array API standard spells it."""
        return self.to(device=device)

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return NotImplemented if _is_incomparable(other) else logic.equal(self, other)

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        return NotImplemented if _is_incomparable(other) else logic.not_equal(self, other)

    __hash__ = TensorBase.__hash__

    def __iter__(self) -> Iterator[Tensor]:
        rows = conversion.snapshot(self)
        return (rows[position] for position in range(len(rows)))

    def __setitem__(self, key: object, values: object) -> NoReturn:
        raise DTypeError(
            "tensors are values and cannot be changed in place; write "
            "t = t.index_assign(key, values), or field.assign(field.index_assign(key, values)), "
            "which cuts the gradient of the values"
        )

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], *_: object, **__: object) -> NoReturn:
        raise DTypeError(
            f"PyTorch's {function.__name__} was given an nnkit tensor; use nnkit's own layer or "
            "function, or pass torch.from_numpy(t.numpy()), which cuts its gradient"
        )

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        twin = copied(self.detach()) if is_foreign(self._data) else self.detach()
        twin._tracked = self._tracked and self._source is None
        return twin


TensorBase.wrap = Tensor._holding
einops_backend.install()
