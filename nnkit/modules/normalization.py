"""Layers that normalize each sample by itself, and batch normalization."""

from typing import ClassVar

from nnkit.autograd.tensor import Tensor
from nnkit.core.promotion import TensorLike, as_array_like
from nnkit.errors import ShapeError
from nnkit.fields import init
from nnkit.fields.scalars import Scalar
from nnkit.fields.tensors import Buffer, Parameter
from nnkit.functional import group_norm, layer_norm, rms_norm
from nnkit.functional.arguments import require_counts, require_multiple, require_probability
from nnkit.functional.normalization import batch_norm
from nnkit.modules.module import Module
from nnkit.ops.shapes import Ints, as_shape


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


class RMSNorm(Module):
    """Gives the trailing axes, which must have `normalized_shape`, a mean square of 1.

    `eps` defaults to the machine epsilon of float32.
    """

    eps = Scalar(float)

    def __init__(
        self, normalized_shape: Ints, eps: float | None = None, elementwise_affine: bool = True
    ) -> None:
        self.normalized_shape = shape = as_shape(normalized_shape)
        self.eps = 2.0**-23 if eps is None else eps
        self.weight = Parameter(shape, init.ones) if elementwise_affine else None

    def forward(self, x: TensorLike) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(Module):
    """Normalizes each group of channels in each sample of `(batch, channels, ...)`."""

    eps = Scalar(float)

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
    ) -> None:
        require_multiple("num_channels", num_channels, "num_groups", num_groups)
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps = eps
        self.weight = Parameter(num_channels, init.ones) if affine else None
        self.bias = Parameter(num_channels, init.zeros) if affine and bias else None

    def forward(self, x: TensorLike) -> Tensor:
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class BatchNorm(Module):
    """Normalizes each channel, on axis 1: in training by the batch, else by running statistics.

    Those move by `momentum` towards each finite batch's; None keeps the cumulative average. While
    `statistics_frozen`, which `freeze` sets, the layer acts as in eval mode.
    """

    eps = Scalar(float)
    _ranks: ClassVar[tuple[int, ...]]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
    ) -> None:
        require_counts(num_features=num_features)
        require_probability("momentum", momentum or 0)
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.statistics_frozen = False
        self.weight = Parameter(num_features, init.ones) if affine else None
        self.bias = Parameter(num_features, init.zeros) if affine and bias else None
        self.running_mean, self.running_var = (
            Buffer(num_features, reset, full_precision=True) if track_running_stats else None
            for reset in (init.zeros, init.ones)
        )
        self.num_batches_tracked = Buffer((), init.zeros, "int64") if track_running_stats else None

    def forward(self, x: TensorLike) -> Tensor:
        if len(shape := as_array_like(x).shape) not in self._ranks:
            ranks = " or ".join(map(str, self._ranks))
            raise ShapeError(f"expected (batch, channels, ...) with {ranks} axes, got {shape}")
        by_batch = self.running_mean is None or (self.training and not self.statistics_frozen)
        return batch_norm(
            x,
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            by_batch,
            self.momentum,
            self.eps,
            num_batches_tracked=self.num_batches_tracked,
        )


class BatchNorm1d(BatchNorm):
    """Batch normalization of `(batch, channels)` or `(batch, channels, length)`."""

    _ranks = (2, 3)


class BatchNorm2d(BatchNorm):
    """Batch normalization of `(batch, channels, height, width)`."""

    _ranks = (4,)


class BatchNorm3d(BatchNorm):
    """Batch normalization of `(batch, channels, depth, height, width)`."""

    _ranks = (5,)
