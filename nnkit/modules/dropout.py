"""Dropout."""

from nnkit.autograd.streams import RandomStream
from nnkit.autograd.tensor import Tensor
from nnkit.core.promotion import TensorLike, as_floating
from nnkit.errors import ShapeError
from nnkit.functional.arguments import require_probability
from nnkit.functional.layers import dropout
from nnkit.modules.module import Module
from nnkit.ops.creation import ones


class Dropout(Module):
    """In training, zeroes each element with probability `p` and scales up the others.

    Its masks come from its own stream, which is seeded by `build` and saved with the model.
    """

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        require_probability("p", p)
        self.p = p
        self.stream = RandomStream()

    def forward(self, x: TensorLike) -> Tensor:
        return dropout(x, self.p, self.training, stream=self.stream)


class Dropout2d(Dropout):
    """`Dropout` of whole channels of `(batch, channels, height, width)`."""

    def forward(self, x: TensorLike) -> Tensor:
        x = as_floating(x)
        if x.ndim != 4:
            raise ShapeError(f"expected (batch, channels, height, width), got shape {x.shape}")
        return x * super().forward(ones((*x.shape[:2], 1, 1), x.dtype, x.device))
