"""Convolutions of 1, 2 and 3 axes, and their transposes. 16-bit operands sum in float32."""

from collections.abc import Callable
from typing import Protocol

from nnkit.autograd.tensor import Tensor
from nnkit.core.cache import LARGE_WINDOWED
from nnkit.core.composite import composite
from nnkit.core.promotion import TensorLike, as_floating, unify
from nnkit.core.views import reshape_unchecked
from nnkit.errors import ArgumentError, ShapeError
from nnkit.functional.images import channels_first, channels_last, count_windows, per_axis
from nnkit.graph.sizes import fixed
from nnkit.ops.convolution import convolve, convolve_transposed
from nnkit.ops.products import as_factor
from nnkit.ops.shapes import Ints, flatten
from nnkit.ops.windows import Slide


class Convolution(Protocol):
    def __call__(
        self,
        x: TensorLike,
        weight: TensorLike,
        bias: TensorLike | None = None,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
    ) -> Tensor: ...


class TransposedConvolution(Protocol):
    def __call__(
        self,
        x: TensorLike,
        weight: TensorLike,
        bias: TensorLike | None = None,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        dilation: Ints = 1,
    ) -> Tensor: ...


def _convolution(axes: int) -> Convolution:
    def convolution(
        x: TensorLike,
        weight: TensorLike,
        bias: TensorLike | None = None,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
    ) -> Tensor:
        """For `x` of `([batch,] in, *space)` and a weight of `(out, in / groups, *window)`.

        `padding` adds zeros, and may be `"valid"` or `"same"`.
        """

        def on_groups(image: Tensor, weight: Tensor) -> Tensor:
            strides = per_axis("stride", stride, axes)
            dilations, sizes = per_axis("dilation", dilation, axes), weight.shape[3:]
            totals = _total_padding(padding, sizes, strides, dilations)
            slides = [
                Slide(count_windows(length + total, size, step, gap), size, step, gap, total // 2)
                for length, total, size, step, gap in zip(
                    image.shape[1:-2], totals, sizes, strides, dilations, strict=True
                )
            ]
            return convolve(image, weight, slides)

        return _in_groups(on_groups, x, weight, bias, groups, axes, reads=2)

    convolution.__name__ = convolution.__qualname__ = f"conv{axes}d"
    return composite(convolution, threshold=LARGE_WINDOWED, name=convolution.__name__)


def _transposed(axes: int) -> TransposedConvolution:
    def transposed(
        x: TensorLike,
        weight: TensorLike,
        bias: TensorLike | None = None,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        dilation: Ints = 1,
    ) -> Tensor:
        """The adjoint of a convolution, for a weight of `(in, out / groups, *window)`."""

        def on_groups(image: Tensor, weight: Tensor) -> Tensor:
            steps = per_axis("stride", stride, axes), per_axis("dilation", dilation, axes)
            cuts = per_axis("padding", padding, axes, least=0)
            slides = list(map(Slide, image.shape[1:], weight.shape[3:], *steps, cuts))
            extras = per_axis("output_padding", output_padding, axes, least=0)
            if any(extra >= max(step) for extra, *step in zip(extras, *steps, strict=True)):
                raise ArgumentError(f"output_padding {extras} must be below stride or dilation")
            space = [s.span - 2 * s.before + n for s, n in zip(slides, extras, strict=True)]
            if any(length < 1 for length in space):
                raise ShapeError(f"padding {padding} leaves nothing of the output; use less")
            return convolve_transposed(image, weight, slides, tuple(space))

        return _in_groups(on_groups, x, weight, bias, groups, axes, reads=1)

    transposed.__name__ = transposed.__qualname__ = f"conv_transpose{axes}d"
    return composite(transposed, threshold=LARGE_WINDOWED, name=transposed.__name__)


def _total_padding(
    padding: Ints | str, sizes: tuple[int, ...], strides: Ints, dilations: tuple[int, ...]
) -> list[int]:
    if not isinstance(padding, str):
        return [2 * width for width in per_axis("padding", padding, len(sizes), least=0)]
    if padding == "valid":
        return [0] * len(sizes)
    if padding != "same" or strides != (1,) * len(sizes):
        raise ArgumentError(
            f'expected padding to be numbers, "valid", or "same" with stride 1; got {padding!r}'
        )
    return [(size - 1) * dilation for size, dilation in zip(sizes, dilations, strict=True)]


def _in_groups(
    on_groups: Callable[[Tensor, Tensor], Tensor],
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None,
    groups: int,
    axes: int,
    reads: int,
) -> Tensor:
    """`reads` is the axis of the grouped weight that meets the input's channels."""
    x, weight, *biases = unify(x, weight) if bias is None else unify(x, weight, bias)
    groups, window = fixed((groups, weight.shape[2:]))
    x, image = as_floating(x), channels_last(as_factor(x), axes)
    if weight.ndim != axes + 2 or not weight.size or groups < 1 or weight.shape[0] % groups:
        raise ShapeError(
            f"expected a weight with {axes + 2} axes, the first a multiple of groups={groups}; "
            f"got shape {weight.shape}"
        )
    weight = reshape_unchecked(
        as_factor(weight), (groups, weight.shape[0] // groups, weight.shape[1], *window)
    )
    if image.shape[-1] != groups * weight.shape[reads]:
        raise ShapeError(
            f"expected {groups * weight.shape[reads]} channels on axis {x.ndim - axes - 1}, got "
            f"shape {x.shape}; in_channels must equal the channels of what comes before"
        )
    grouped = reshape_unchecked(image, (*image.shape[:-1], groups, weight.shape[reads]))
    y = flatten(on_groups(grouped, weight), -2)
    if biases and biases[0].shape != y.shape[-1:]:
        raise ShapeError(f"expected a bias of shape {y.shape[-1:]}, got {biases[0].shape}")
    return channels_first(y + biases[0] if biases else y, like=x)


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed, (1, 2, 3))
