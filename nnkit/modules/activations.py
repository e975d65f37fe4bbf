"""Activation functions as layers."""

from nnkit.autograd.operands import TensorLike
from nnkit.autograd.tensor import Tensor
from nnkit.functional import relu, tanh
from nnkit.modules.module import Module


class ReLU(Module):
    def forward(self, x: TensorLike) -> Tensor:
        return relu(x)


class Tanh(Module):
    def forward(self, x: TensorLike) -> Tensor:
        return tanh(x)
