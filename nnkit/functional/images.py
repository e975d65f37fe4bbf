"""What convolution and pooling share. PyTorch's layout is the interface; inside, channels are last.

Results are views of channels-last memory, so a chain of such layers never moves an element.
"""

from nnkit.autograd.tensor import Tensor
from nnkit.errors import ArgumentError, ShapeError
from nnkit.graph.sizes import fixed
from nnkit.ops.shapes import Ints, as_ints, moveaxis


def channels_last(x: Tensor, axes: int) -> Tensor:
    """From `([batch,] channels, *space)` to `(batch, *space, channels)`."""
    if x.ndim - axes not in (1, 2) or 0 in x.shape[-axes:]:
        raise ShapeError(
            f"expected a batch axis (or none), channels, and {axes} more axes that are not empty; "
            f"got shape {x.shape}"
        )
    return moveaxis(x if x.ndim == axes + 2 else x[None], 1, -1)


def channels_first(y: Tensor, like: Tensor) -> Tensor:
    """Undoes `channels_last(like)`, with the dtype of `like`."""
    y = moveaxis(y.to(like.dtype), -1, 1)
    return y if y.ndim == like.ndim else y[0]


def per_axis(
    name: str, value: Ints, axes: int, least: int = 1, may_vary: bool = False
) -> tuple[int, ...]:
    values = as_ints(value) if may_vary else fixed(as_ints(value))
    if len(values) not in (1, axes) or any(n < least for n in values):
        raise ArgumentError(f"expected {name} to be 1 or {axes} integers from {least}; got {value}")
    return values * (axes // len(values))


def count_windows(length: int, size: int, stride: int, dilation: int) -> int:
    """How many fit along an axis whose `length` includes its padding."""
    reach = (size - 1) * dilation + 1
    if reach > length:
        raise ShapeError(
            f"a window of {reach} does not fit an axis of {length}, padding included; "
            "use a larger input, or more padding"
        )
    return (length - reach) // stride + 1
