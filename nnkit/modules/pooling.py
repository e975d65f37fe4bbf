"""Pooling, of `(batch, channels, ...)` or of one sample `(channels, ...)`."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from nnkit import functional as F
from nnkit.autograd.tensor import Tensor
from nnkit.core.promotion import TensorLike
from nnkit.functional.arguments import require_choice
from nnkit.modules.module import Module
from nnkit.ops.shapes import Ints


class _Pool(Module):
    _pool: ClassVar[Callable[..., Tensor]]


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        require_choice("return_indices", return_indices, [False])
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation, self.ceil_mode = padding, dilation, ceil_mode

    def forward(self, x: TensorLike) -> Tensor:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return type(self)._pool(x, *window, ceil_mode=self.ceil_mode)


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode = padding, ceil_mode
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, x: TensorLike) -> Tensor:
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return type(self)._pool(x, *window, self.count_include_pad, self.divisor_override)


class _AdaptivePool(_Pool):
    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        self.output_size = output_size

    def forward(self, x: TensorLike) -> Tensor:
        return type(self)._pool(x, self.output_size)


class _AdaptiveMaxPool(_AdaptivePool):
    def __init__(
        self, output_size: int | Sequence[int | None], return_indices: bool = False
    ) -> None:
        require_choice("return_indices", return_indices, [False])
        super().__init__(output_size)


class MaxPool1d(_MaxPool):
    """The largest value in each window over the last axis."""

    _pool = F.max_pool1d


class MaxPool2d(_MaxPool):
    """The largest value in each window over the last two axes."""

    _pool = F.max_pool2d


class MaxPool3d(_MaxPool):
    """The largest value in each window over the last three axes."""

    _pool = F.max_pool3d


class AvgPool1d(_AvgPool):
    """The mean of each window over the last axis."""

    _pool = F.avg_pool1d


class AvgPool2d(_AvgPool):
    """The mean of each window over the last two axes."""

    _pool = F.avg_pool2d


class AvgPool3d(_AvgPool):
    """The mean of each window over the last three axes."""

    _pool = F.avg_pool3d


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """Max pooling of the last axis to `output_size`."""

    _pool = F.adaptive_max_pool1d


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """Max pooling of the last two axes to `output_size`."""

    _pool = F.adaptive_max_pool2d


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """Max pooling of the last three axes to `output_size`."""

    _pool = F.adaptive_max_pool3d


class AdaptiveAvgPool1d(_AdaptivePool):
    """Average pooling of the last axis to `output_size`."""

    _pool = F.adaptive_avg_pool1d


class AdaptiveAvgPool2d(_AdaptivePool):
    """Average pooling of the last two axes to `output_size`."""

    _pool = F.adaptive_avg_pool2d


class AdaptiveAvgPool3d(_AdaptivePool):
    """Average pooling of the last three axes to `output_size`."""

    _pool = F.adaptive_avg_pool3d
