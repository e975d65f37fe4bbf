"""Dropout."""

from nnkit.autograd.operands import TensorLike
from nnkit.autograd.streams import RandomStream
from nnkit.autograd.tensor import Tensor
from nnkit.functional.layers import dropout, require_probability
from nnkit.modules.module import Module


class Dropout(Module):
    """In training, zeroes each element with probability `p` and scales up the others.

    Its masks come from its own stream, which is seeded by `build` and saved with the model.
    """

    def __init__(self, p: float = 0.5) -> None:
        require_probability("p", p)
        self.p = p
        self.stream = RandomStream()

    def forward(self, x: TensorLike) -> Tensor:
        return dropout(x, self.p, self.training, stream=self.stream)
