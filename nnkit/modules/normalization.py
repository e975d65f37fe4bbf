"""Layers that normalize each sample by itself."""

from nnkit.autograd.tensor import Tensor
from nnkit.core.promotion import TensorLike
from nnkit.fields import init
from nnkit.fields.scalars import Scalar
from nnkit.fields.tensors import Parameter
from nnkit.functional import group_norm, layer_norm, rms_norm
from nnkit.functional.arguments import require_multiple
from nnkit.modules.module import Module
from nnkit.ops.shapes import Ints, as_shape


class LayerNorm(Module):
    """Normalizes over the trailing axes, which must have `normalized_shape`."""

    eps = Scalar(float)

    def __init__(
        self,
        normalized_shape: Ints,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        self.normalized_shape = shape = as_shape(normalized_shape)
        self.eps = eps
        self.weight = Parameter(shape, init.ones) if elementwise_affine else None
        self.bias = Parameter(shape, init.zeros) if elementwise_affine and bias else None

    def forward(self, x: TensorLike) -> Tensor:
        return layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    """Gives the trailing axes, which must have `normalized_shape`, a mean square of 1.

    `eps` defaults to the machine epsilon of float32.
    """

    eps = Scalar(float)

    def __init__(
        self, normalized_shape: Ints, eps: float | None = None, elementwise_affine: bool = True
    ) -> None:
        self.normalized_shape = shape = as_shape(normalized_shape)
        self.eps = 2.0**-23 if eps is None else eps
        self.weight = Parameter(shape, init.ones) if elementwise_affine else None

    def forward(self, x: TensorLike) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(Module):
    """Normalizes each group of channels in each sample of `(batch, channels, ...)`."""

    eps = Scalar(float)

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
    ) -> None:
        require_multiple("num_channels", num_channels, "num_groups", num_groups)
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps = eps
        self.weight = Parameter(num_channels, init.ones) if affine else None
        self.bias = Parameter(num_channels, init.zeros) if affine and bias else None

    def forward(self, x: TensorLike) -> Tensor:
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)
