"""Convolutions, of `(batch, channels, ...)` or of one sample `(channels, ...)`."""

from collections.abc import Callable
from math import prod
from typing import ClassVar, Literal

from nnkit import functional as F
from nnkit.autograd.tensor import Tensor
from nnkit.core.promotion import TensorLike, as_tensor
from nnkit.errors import ArgumentError, ShapeError
from nnkit.fields import init
from nnkit.fields.tensors import Parameter
from nnkit.functional.arguments import require_choice, require_multiple
from nnkit.functional.images import per_axis
from nnkit.modules.module import Module
from nnkit.ops.shapes import Ints, as_ints

PaddingMode = Literal["zeros", "reflect", "replicate", "circular"]


class _Kernels(Module):
    _rank: ClassVar[int]
    _convolve: ClassVar[Callable[..., Tensor]]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints,
        dilation: Ints,
        groups: int,
        bias: bool,
    ) -> None:
        require_multiple("in_channels", in_channels, "groups", groups)
        require_multiple("out_channels", out_channels, "groups", groups)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_axis("kernel_size", kernel_size, self._rank)
        self.stride = per_axis("stride", stride, self._rank)
        self.dilation = per_axis("dilation", dilation, self._rank)
        rows, columns = out_channels, in_channels
        if isinstance(self, _ConvTranspose):
            rows, columns = columns, rows
        shape = (rows, columns // groups, *self.kernel_size)
        reset = init.fan_in_uniform(prod(shape[1:]))
        self.weight = Parameter(shape, reset)
        self.bias = Parameter((out_channels,), reset) if bias else None

    def _reaches(self) -> list[int]:
        """The distance from the kernel's first tap to its last, along each axis."""
        return [gap * (size - 1) for gap, size in zip(self.dilation, self.kernel_size, strict=True)]

    def _as_input(self, x: TensorLike) -> Tensor:
        x = as_tensor(x, like=self.weight)
        if x.ndim - self._rank not in (1, 2):
            raise ShapeError(
                f"expected (batch, channels) and {self._rank} more axes, got {x.shape}"
            )
        return x


class _Conv(_Kernels):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints | Literal["same", "valid"] = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: PaddingMode = "zeros",
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups, bias)
        require_choice("padding_mode", padding_mode, ["zeros", "reflect", "replicate", "circular"])
        if isinstance(padding, str):
            require_choice("padding", padding, ["same", "valid"])
        else:
            padding = per_axis("padding", padding, self._rank, least=0)
        if padding == "same" and max(self.stride) > 1:
            halves = tuple(reach // 2 for reach in self._reaches())
            raise ArgumentError(
                f'padding="same" needs stride 1, got {stride}; pad by a number: padding={halves}'
            )
        self.padding, self.padding_mode = padding, padding_mode

    def forward(self, x: TensorLike) -> Tensor:
        padding: Ints | str = self.padding
        if self.padding_mode != "zeros" and padding != "valid":
            x, padding = F.pad(self._as_input(x), self._margins(), self.padding_mode), 0
        settings = self.stride, padding, self.dilation, self.groups
        return type(self)._convolve(x, self.weight, self.bias, *settings)

    def _margins(self) -> list[int]:
        """The widths for `functional.pad`: before and after each axis, from the last one."""
        totals = self._reaches() if isinstance(self.padding, str) else [2 * n for n in self.padding]
        return [width for total in totals[::-1] for width in (total // 2, total - total // 2)]


class _ConvTranspose(_Kernels):
    _output_axis = 1  # of the weight

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        padding_mode: Literal["zeros"] = "zeros",
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups, bias)
        require_choice("padding_mode", padding_mode, ["zeros"])
        self.padding = per_axis("padding", padding, self._rank, least=0)
        self.output_padding = per_axis("output_padding", output_padding, self._rank, least=0)

    def forward(self, x: TensorLike, output_size: Ints | None = None) -> Tensor:
        """`output_size` overrides `output_padding`, and must be a size that the stride allows."""
        extra = self.output_padding
        if output_size is not None:
            extra = self._padding_for(self._as_input(x), as_ints(output_size))
        settings = self.stride, self.padding, extra, self.groups, self.dilation
        return type(self)._convolve(x, self.weight, self.bias, *settings)

    def _padding_for(self, x: Tensor, wanted: tuple[int, ...]) -> tuple[int, ...]:
        if len(wanted) not in (self._rank, x.ndim):
            raise ShapeError(f"expected an output_size for {self._rank} axes, got {wanted}")
        extra = []
        for axis in range(-self._rank, 0):
            stride = self.stride[axis]
            least = (
                (x.shape[axis] - 1) * stride - 2 * self.padding[axis] + self._reaches()[axis] + 1
            )
            if not least <= wanted[axis] < least + stride:
                raise ShapeError(
                    f"for an input of shape {x.shape}, expected an output_size from {least} to "
                    f"{least + stride - 1} on axis {axis}, got {wanted}"
                )
            extra.append(wanted[axis] - least)
        return tuple(extra)


class Conv1d(_Conv):
    """Convolves `(batch, in, length)`. The weight is `(out, in / groups, *kernel)`."""

    _rank, _convolve = 1, F.conv1d


class Conv2d(_Conv):
    """Convolves `(batch, in, height, width)`. The weight is `(out, in / groups, *kernel)`."""

    _rank, _convolve = 2, F.conv2d


class Conv3d(_Conv):
    """Convolves `(batch, in, d, h, w)`. The weight is `(out, in / groups, *kernel)`."""

    _rank, _convolve = 3, F.conv3d


class ConvTranspose1d(_ConvTranspose):
    """The transpose of `Conv1d`. The weight is `(in, out / groups, *kernel)`."""

    _rank, _convolve = 1, F.conv_transpose1d


class ConvTranspose2d(_ConvTranspose):
    """The transpose of `Conv2d`. The weight is `(in, out / groups, *kernel)`."""

    _rank, _convolve = 2, F.conv_transpose2d


class ConvTranspose3d(_ConvTranspose):
    """The transpose of `Conv3d`. The weight is `(in, out / groups, *kernel)`."""

    _rank, _convolve = 3, F.conv_transpose3d
