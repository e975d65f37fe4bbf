"""Normalization layers."""

from nnkit.autograd.operands import TensorLike
from nnkit.autograd.ops.shapes import Ints, as_shape
from nnkit.autograd.tensor import Tensor
from nnkit.fields import init
from nnkit.fields.scalars import Scalar
from nnkit.fields.tensors import Parameter
from nnkit.functional import layer_norm
from nnkit.modules.module import Module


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
