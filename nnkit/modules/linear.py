"""Linear layers."""

from nnkit.autograd.sparse import SparseBatch
from nnkit.autograd.tensor import Tensor
from nnkit.core.promotion import TensorLike
from nnkit.errors import DTypeError
from nnkit.fields import init
from nnkit.fields.tensors import Parameter
from nnkit.functional import linear
from nnkit.modules.module import Module


class Linear(Module):
    """Applies `x @ weight.T + bias` over the last axis."""

    _matrices = ("weight",)  # what `quantize` takes

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features, self.out_features = in_features, out_features
        reset = init.fan_in_uniform(in_features)
        self.weight = Parameter((out_features, in_features), reset)
        self.bias = Parameter((out_features,), reset) if bias else None

    def forward(self, x: TensorLike) -> Tensor:
        return linear(x, self.weight, self.bias)


class SparseLinear(Module):
    """Applies `x @ weight + bias` to a `SparseBatch`. Each feature has a row of the weight."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features, self.out_features = in_features, out_features
        reset = init.fan_in_uniform(in_features)
        self.weight = Parameter((in_features, out_features), reset)
        self.bias = Parameter((out_features,), reset) if bias else None

    def forward(self, x: SparseBatch) -> Tensor:
        if not isinstance(x, SparseBatch):
            raise DTypeError(
                f"expected a SparseBatch, got {type(x).__name__}; for dense input, write "
                f"x @ layer.weight{'' if self.bias is None else ' + layer.bias'}"
            )
        return x @ self.weight if self.bias is None else x @ self.weight + self.bias
