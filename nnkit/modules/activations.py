"""Activation functions as layers. `nnkit.functional` documents their formulas.

`inplace` is accepted for code that was written for PyTorch, and does nothing: tensors are values.
"""

from typing import Literal

from nnkit import functional as F
from nnkit.autograd.tensor import Tensor
from nnkit.core.promotion import TensorLike
from nnkit.errors import ArgumentError
from nnkit.fields.init import Constant
from nnkit.fields.tensors import Parameter
from nnkit.functional.arguments import require_choice
from nnkit.modules.module import Module


class _TakesInplace(Module):
    def __init__(self, inplace: bool = False) -> None:
        pass


class ReLU(_TakesInplace):
    """`F.relu` as a layer."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.relu(x)


class ReLU6(_TakesInplace):
    """`F.relu6` as a layer."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.relu6(x)


class SiLU(_TakesInplace):
    """`F.silu` as a layer."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.silu(x)


class Mish(_TakesInplace):
    """`F.mish` as a layer."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.mish(x)


class Hardsigmoid(_TakesInplace):
    """`F.hardsigmoid` as a layer."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.hardsigmoid(x)


class Hardswish(_TakesInplace):
    """`F.hardswish` as a layer."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.hardswish(x)


class Tanh(Module):
    """`F.tanh` as a layer."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.tanh(x)


class Sigmoid(Module):
    """`F.sigmoid` as a layer."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.sigmoid(x)


class LogSigmoid(Module):
    """`F.log_sigmoid` as a layer."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.log_sigmoid(x)


class LeakyReLU(Module):
    """`F.leaky_relu` as a layer."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: TensorLike) -> Tensor:
        return F.leaky_relu(x, self.negative_slope)


class PReLU(Module):
    """`F.prelu` with one learned slope, or one for each channel."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        self.weight = Parameter((num_parameters,), Constant(init))

    def forward(self, x: TensorLike) -> Tensor:
        return F.prelu(x, self.weight)


class ELU(Module):
    """`F.elu` as a layer."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha

    def forward(self, x: TensorLike) -> Tensor:
        return F.elu(x, self.alpha)


class GELU(Module):
    """`F.gelu` as a layer."""

    def __init__(self, approximate: Literal["none", "tanh"] = "none") -> None:
        require_choice("approximate", approximate, ["none", "tanh"])
        self.approximate = approximate

    def forward(self, x: TensorLike) -> Tensor:
        return F.gelu(x, self.approximate)


class Softplus(Module):
    """`F.softplus` as a layer."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, x: TensorLike) -> Tensor:
        return F.softplus(x, self.beta, self.threshold)


class Hardtanh(Module):
    """`F.hardtanh` as a layer."""

    def __init__(
        self,
        min_val: float = -1.0,
        max_val: float = 1.0,
        inplace: bool = False,
        min_value: float | None = None,
        max_value: float | None = None,
    ) -> None:
        """`min_value` and `max_value` are PyTorch's older names for the bounds."""
        self.min_val = min_val if min_value is None else min_value
        self.max_val = max_val if max_value is None else max_value

    def forward(self, x: TensorLike) -> Tensor:
        return F.hardtanh(x, self.min_val, self.max_val)


class GLU(Module):
    """`F.glu` as a layer."""

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, x: TensorLike) -> Tensor:
        return F.glu(x, self.dim)


class _AlongAxis(Module):
    def __init__(self, dim: int | None = None) -> None:
        if dim is None:
            raise ArgumentError(
                f"expected the axis, as in {type(self).__name__}(dim=-1) for the last one, or "
                "dim=1 for the channels of images"
            )
        self.dim = dim


class Softmax(_AlongAxis):
    """`F.softmax` along `dim`, which must be given."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.softmax(x, self.dim)


class LogSoftmax(_AlongAxis):
    """`F.log_softmax` along `dim`, which must be given."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.log_softmax(x, self.dim)
