"""Layers without state that change a shape, or nothing."""

from typing import Any, TypeVar

from nnkit.autograd.tensor import Tensor
from nnkit.core.promotion import TensorLike, as_tensor
from nnkit.functional.interpolation import Factors, interpolate, require_resizing
from nnkit.functional.resampling import pixel_shuffle, unfold
from nnkit.modules.module import Module
from nnkit.ops.shapes import Ints, as_axes, as_ints, flatten

T = TypeVar("T")


class Identity(Module):
    """Returns its input. It takes any arguments, so that it can stand in for any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, x: T) -> T:
        return x


class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim`, both included, into one."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: TensorLike) -> Tensor:
        return flatten(x, self.start_dim, self.end_dim)


class Unflatten(Module):
    """Splits the axis `dim` into several. One of their sizes may be -1."""

    def __init__(self, dim: int, unflattened_size: Ints) -> None:
        self.dim, self.unflattened_size = dim, as_ints(unflattened_size)

    def forward(self, x: TensorLike) -> Tensor:
        x = as_tensor(x)
        (axis,) = as_axes(self.dim, x.ndim)
        return x.reshape(*x.shape[:axis], *self.unflattened_size, *x.shape[axis + 1 :])


class Unfold(Module):
    """The patches of images, as the columns of matrices; see `functional.unfold`."""

    def __init__(
        self, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1
    ) -> None:
        self.kernel_size, self.dilation = kernel_size, dilation
        self.padding, self.stride = padding, stride

    def forward(self, x: TensorLike) -> Tensor:
        return unfold(x, self.kernel_size, self.dilation, self.padding, self.stride)


class PixelShuffle(Module):
    """Enlarges images, with the new pixels from their channels; see `functional.pixel_shuffle`."""

    def __init__(self, upscale_factor: int) -> None:
        self.upscale_factor = upscale_factor

    def forward(self, x: TensorLike) -> Tensor:
        return pixel_shuffle(x, self.upscale_factor)


class Upsample(Module):
    """Resizes the axes after `(batch, channels)`; see `functional.interpolate`."""

    def __init__(
        self,
        size: Ints | None = None,
        scale_factor: Factors | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        require_resizing(size, scale_factor, mode, align_corners)
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, x: TensorLike) -> Tensor:
        return interpolate(
            x,
            self.size,
            self.scale_factor,
            self.mode,
            self.align_corners,
            self.recompute_scale_factor,
        )
