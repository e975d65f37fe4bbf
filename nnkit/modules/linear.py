"""Linear layers."""

from nnkit.autograd.operands import TensorLike
from nnkit.autograd.tensor import Tensor
from nnkit.fields import init
from nnkit.fields.tensors import Parameter
from nnkit.functional import linear
from nnkit.modules.module import Module


class Linear(Module):
    """Applies `x @ weight.T + bias` over the last axis."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features, self.out_features = in_features, out_features
        reset = init.Uniform(in_features**-0.5 if in_features > 0 else 0.0)
        self.weight = Parameter((out_features, in_features), reset)
        self.bias = Parameter((out_features,), reset) if bias else None

    def forward(self, x: TensorLike) -> Tensor:
        return linear(x, self.weight, self.bias)
