"""Sliding windows over the middle axes of a channels-last tensor, `(batch, *space, channels)`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

from nnkit.core.conversion import widen
from nnkit.core.dispatch import apply
from nnkit.core.tape import Op, SliceGradient
from nnkit.core.views import add_slices, basic_slice, reshape_unchecked
from nnkit.graph import primitives
from nnkit.graph.primitives import Shape
from nnkit.graph.sizes import identical, same_shape, upper_bound
from nnkit.ops.joining import pad

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor


class Slide(NamedTuple):
    """Along one axis: `count` windows of `size` elements. The first starts `before` the axis."""

    count: int  # type: ignore[assignment]
    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0

    @property
    def span(self) -> int:
        """From the start of the first window to the end of the last."""
        return (self.count - 1) * self.stride + (self.size - 1) * self.dilation + 1

    def tap(self, position: int) -> slice:
        """The elements that have one position in their windows."""
        start = position * self.dilation
        return slice(start, start + (self.count - 1) * self.stride + 1, self.stride)


Slides = Sequence[Slide]


def framed(x: Tensor, slides: Slides, fill: float = 0) -> Tensor:
    """`x` from where the windows start, padded so that they fit. It may go on past their end."""
    crops, widths = [], []
    for length, slide in zip(x.shape[1:], slides, strict=False):
        start, before = min(max(-slide.before, 0), length), max(slide.before, 0)
        missing = slide.span - before - (length - start)
        # With a stride it depends on a remainder. Its largest value serves every length.
        most = upper_bound(missing)
        crops.append(slice(start or None, None))
        widths.append((before, max(missing if most is None else most, 0)))
    if any(crop.start for crop in crops):
        x = basic_slice(x, (slice(None), *crops, ...))
    if not any(map(any, widths)):
        return x
    return pad(x, [(0, 0), *widths, *[(0, 0)] * (x.ndim - len(slides) - 1)], value=fill)


def _overlapped(g: Tensor, slides: Slides, operand_shape: Shape) -> Tensor:
    slices = []
    for positions in product(*(range(slide.size) for slide in slides)):
        inside = [item for position in positions for item in (slice(None), position)]
        key = (slice(None), *map(Slide.tap, slides, positions), ...)
        slices.append(SliceGradient(widen(basic_slice(g, (slice(None), *inside, ...))), key))
    return add_slices(operand_shape, slices)


_windows = Op(primitives.windows, _overlapped)


def windows(x: Tensor, slides: Slides, fill: float = 0) -> Tensor:
    """A view in which each axis of space has become two: the window, and the position in it."""
    x = framed(x, slides, fill)
    if all(s.dilation == 1 and identical(s.span, s.count * s.size) for s in slides):
        spans = [slide.span for slide in slides]
        if not same_shape(spans, x.shape[1 : len(slides) + 1]):
            x = basic_slice(x, (slice(None), *map(slice, spans), ...))
        pairs = [size for slide in slides for size in (slide.count, slide.size)]
        return reshape_unchecked(x, (x.shape[0], *pairs, *x.shape[len(slides) + 1 :]))
    return apply(_windows, x, slides=tuple(slides))
