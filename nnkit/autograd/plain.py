"""A tensor that stands in for a NumPy array, inside a compiled function."""

from collections.abc import Callable
from typing import Any

from nnkit.autograd.operands import is_tensor
from nnkit.autograd.tensor import Tensor

_OPERATORS = ("add", "sub", "mul", "truediv", "pow", "matmul")
_ARRAY_METHODS = (
    *(f"__{prefix}{name}__" for name in _OPERATORS for prefix in ("", "r")),
    *("__neg__", "__abs__", "__getitem__", "astype", "clip"),
    *("reshape", "flatten", "squeeze", "swapaxes", "transpose", "sum", "mean", "max", "min"),
)


class PlainTensor(Tensor):
    """It adapts to the tensors that it meets, as the array would have without `nn.compile`.

    So float64 data widens no float32 model, even after `x / 255` or `x.reshape(...)`.
    """

    __slots__ = ()
    is_plain = True

    def to(self, *targets: Any, **named: Any) -> Tensor:
        return self.detach().to(*targets, **named)


def _staying_plain(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def wrapper(*arguments: Any, **options: Any) -> Tensor:
        if any(map(is_tensor, arguments)):
            return method(*arguments, **options)
        exact = (x.detach() if isinstance(x, PlainTensor) else x for x in arguments)
        return PlainTensor(method(*exact, **options)._data)

    return wrapper


for _name in _ARRAY_METHODS:
    setattr(PlainTensor, _name, _staying_plain(getattr(Tensor, _name)))
