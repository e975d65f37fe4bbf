"""A tensor that stands in for a NumPy array, inside a compiled function."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from nnkit.autograd.conversion import cast
from nnkit.autograd.operands import is_tensor
from nnkit.autograd.tensor import Tensor
from nnkit.errors import CompileError
from nnkit.graph.dtypes import FLOAT64, as_dtype

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_PROMOTING = (*(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")), "clip")
_AVERAGING = ("mean", "var", "std")
_OTHERS = (
    *("__matmul__", "__rmatmul__", "__neg__", "__abs__", "__getitem__", "astype", "round"),
    *("reshape", "flatten", "squeeze", "swapaxes", "transpose", "sum", "cumsum", "max", "min"),
)


class PlainTensor(Tensor):
    """It adapts to the tensors that it meets, as the array would have without `nn.compile`.

    So float64 data widens no float32 model, even after `x / 255` or `x.reshape(...)`. Until it
    meets one, its dtypes are NumPy's.
    """

    __slots__ = ()
    is_plain = True

    def to(self, *targets: Any, **named: Any) -> Tensor:
        return self.detach().to(*targets, **named)

    def copy(self) -> Tensor:
        return self

    def ravel(self) -> Tensor:
        return self.flatten()

    def __array_function__(self, function: Callable[..., Any], *_: object) -> NoReturn:
        name = function.__name__
        raise CompileError(f"np.{name} cannot be compiled; use nn.{name}, or call it outside")


def _as_numpy_would(name: str) -> Callable[..., Tensor]:
    method = getattr(Tensor, name)

    def wrapper(*arguments: Any, **options: Any) -> Any:
        if any(map(is_tensor, arguments)):
            return method(*arguments, **options)
        dtype = None
        if name in _PROMOTING:
            samples = [
                np.ones(1, x.dtype) if isinstance(x, PlainTensor | np.ndarray) else x
                for x in arguments
            ]
            with np.errstate(all="ignore"):
                dtype = as_dtype(getattr(samples[0], name)(*samples[1:], **options).dtype)
        elif name in _AVERAGING and not arguments[0].is_floating:
            dtype = FLOAT64
        # Tensors raise integers to a tensor's power as floats.
        working = FLOAT64 if "pow" in name and dtype is not None and dtype.kind in "iu" else dtype
        exact = [
            x.detach().to(dtype=working) if isinstance(x, PlainTensor) else x for x in arguments
        ]
        result = method(*exact, **options)
        return PlainTensor._holding((result if dtype is None else cast(result, dtype))._data)

    return wrapper


for _name in (*_PROMOTING, *_AVERAGING, *_OTHERS):
    setattr(PlainTensor, _name, _as_numpy_would(_name))
