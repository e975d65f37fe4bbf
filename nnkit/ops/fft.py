"""Fourier transforms of real signals. A complex value is a last axis of (real, imaginary).

Signals of 16 bits are computed in float32.
"""

from __future__ import annotations

from functools import partial
from math import prod
from typing import TYPE_CHECKING, Literal, TypeAlias

from nnkit.core.composite import composite
from nnkit.core.conversion import cast, widen
from nnkit.core.dispatch import apply, check
from nnkit.core.promotion import TensorLike, as_floating, as_tensor
from nnkit.core.tape import Op, SliceGradient
from nnkit.core.views import add_slices, broadcast_unchecked, reshape_unchecked
from nnkit.errors import ArgumentError, ShapeError, hints, spellings
from nnkit.graph import primitives
from nnkit.graph.sizes import identical
from nnkit.ops.creation import arange, ones
from nnkit.ops.joining import PadMode, pad
from nnkit.ops.logic import where
from nnkit.ops.shapes import as_axes, as_int
from nnkit.ops.windows import Slide

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor
else:
    __getattr__ = partial(hints.refuse_name, "nnkit.fft", spellings.FFT)

__all__ = ["irfft", "istft", "rfft", "stft"]

Norm: TypeAlias = Literal["backward", "ortho", "forward"] | None

_POWERS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}  # of the length, which divides rfft
_LEAST_OVERLAP = 1e-11  # of the squared windows, as in PyTorch


def _repeats(spectrum: Tensor, size: int) -> Tensor:
    """How often each number stands in the whole spectrum. The ends have no imaginary part."""
    bins = arange(spectrum.shape[-2], device=spectrum.device)[:, None]
    is_real = arange(2, device=spectrum.device) == 0
    return cast(where((bins == 0) | (2 * bins == size), is_real, 2), spectrum.dtype)


def _of_signal(g: Tensor, operand_shape: tuple[int, ...]) -> Tensor:
    repeats = _repeats(g, size := operand_shape[-1])
    return apply(_irfft, where(repeats == 0, 0, g / repeats.clip(1)), size=size)


def _of_spectrum(g: Tensor, size: int) -> Tensor:
    spectrum = apply(_rfft, g)
    return spectrum * _repeats(spectrum, size)


_rfft, _irfft = Op(primitives.rfft, _of_signal), Op(primitives.irfft, _of_spectrum)


def _power(norm: Norm) -> float:
    if norm not in _POWERS:
        raise ArgumentError(f'expected the norm "backward", "ortho" or "forward", got {norm!r}')
    return _POWERS[norm]


def _counted(name: str, count: int, most: int | None = None) -> int:
    count = as_int(count)
    if count < 1 or (most is not None and count > most):
        limit = "" if most is None else f" to {most}"
        raise ArgumentError(f"expected {name} from 1{limit}, got {count}")
    return count


def _padded(x: Tensor, axis: int, before: int, after: int, mode: PadMode = "constant") -> Tensor:
    if identical(before, 0) and identical(after, 0):
        return x
    return pad(x, [(before, after) if n == axis % x.ndim else (0, 0) for n in range(x.ndim)], mode)


def _resized(x: Tensor, axis: int, size: int) -> Tensor:
    """Cut, or padded with zeros, along an axis that counts from the end."""
    if identical(x.shape[axis], size):
        return x
    longer = x if x.shape[axis] >= size else _padded(x, axis, 0, size - x.shape[axis])
    return longer[..., :size, *[slice(None)] * (-1 - axis)]


@composite
def rfft(x: TensorLike, n: int | None = None, axis: int = -1, norm: Norm = None) -> Tensor:
    """The `n // 2 + 1` frequencies from 0 of a real signal along `axis`, with a new last axis of 2.

    The signal is first cut or padded to length `n`. `norm` says which direction divides by `n`:
    `"backward"` (the default), `"forward"`, or `"ortho"` for its root in each.
    """
    x = as_floating(x)
    (axis,) = as_axes(axis, x.ndim)
    n = _counted("a length", x.shape[axis] if n is None else n)
    spectrum = apply(_rfft, _resized(widen(x).moveaxis(axis, -1), -1, n))
    return cast((spectrum * n ** (1 - _power(norm))).moveaxis(-2, axis), x.dtype)


def _spectra(name: str, x: TensorLike, axes: int) -> Tensor:
    x = as_floating(x)
    if x.ndim <= axes or x.shape[-1] != 2:
        raise ShapeError(
            f"{name} expects {axes + 1} or more axes, with (real, imaginary) last; got shape "
            f"{x.shape}; write nn.stack([real, imaginary], axis=-1)"
        )
    return x


@composite
def irfft(x: TensorLike, n: int | None = None, axis: int = -1, norm: Norm = None) -> Tensor:
    """The inverse of `rfft`. `axis` does not count the last one, of (real, imaginary).

    The signal has length `n`, which is `2 * (frequencies - 1)` unless given.
    """
    x = _spectra("irfft", x, 1)
    (axis,) = as_axes(axis, x.ndim - 1)
    n = _counted("a length", 2 * (x.shape[axis] - 1) if n is None else n)
    spectrum = _resized(widen(x).moveaxis(axis, -2), -2, n // 2 + 1)
    spectrum = where(_repeats(spectrum, n) == 0, 0, spectrum * n ** _power(norm))  # for cuFFT
    return cast(apply(_irfft, spectrum, size=n).moveaxis(-1, axis), x.dtype)


def _overlap_add(frames: Tensor, hop: int, length: int) -> Tensor:
    """Sums `(batch, count, size)` frames, a hop's width at a time, into signals of that length."""
    batch, count, size = frames.shape
    starts = range(0, size, hop)
    slices = []
    for turn, start in enumerate(starts):
        piece = frames[..., start : start + hop]
        key = slice(None), slice(turn, turn + count), slice(piece.shape[2]), ...
        slices.append(SliceGradient(piece, key))
    rows = count + len(starts)  # with one to spare, for the samples after the last frame
    return reshape_unchecked(add_slices((batch, rows, hop), slices), (batch, rows * hop))[
        :, :length
    ]


_frames = Op(
    primitives.windows,
    lambda g, slides, operand_shape: _overlap_add(g, slides[0].stride, operand_shape[1]),
)


def _framing(
    like: Tensor, n_fft: int, hop: int | None, width: int | None, window: TensorLike | None
) -> tuple[int, int, Tensor]:
    """The size of a frame, the hop, and the window in the middle of a frame."""
    n_fft = _counted("n_fft", n_fft)
    hop = _counted("hop_length", n_fft // 4 if hop is None else hop)
    width = _counted("win_length", n_fft if width is None else width, n_fft)
    window = ones(width, like.dtype, like.device) if window is None else as_tensor(window, like)
    if window.shape != (width,):
        raise ShapeError(f"expected a window of win_length {width}, got shape {window.shape}")
    before = (n_fft - width) // 2
    return n_fft, hop, _padded(cast(window, like.dtype), 0, before, n_fft - width - before)


@composite
def stft(
    x: TensorLike,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: TensorLike | None = None,
    center: bool = True,
    pad_mode: PadMode = "reflect",
    normalized: bool = False,
) -> Tensor:
    """The short-time Fourier transform: `(..., samples)` to `(..., n_fft // 2 + 1, frames, 2)`.

    A frame starts every `hop_length` samples, `n_fft // 4` unless given. The `window` has
    `win_length` values, and is all ones unless given. With `center`, the signal is padded by
    `n_fft // 2` at each end. `normalized` divides by the root of `n_fft`.
    """
    x = as_floating(x)
    n_fft, hop, window = _framing(wide := widen(x), n_fft, hop_length, win_length, window)
    margin = n_fft // 2 if center else 0
    if not x.shape or x.shape[-1] + 2 * margin < n_fft:
        raise ShapeError(f"expected signals that fill a frame of {n_fft}, got shape {x.shape}")
    signals = reshape_unchecked(wide, (prod(x.shape[:-1]), x.shape[-1]))
    signals = _padded(signals, 1, margin, margin, pad_mode)
    count = (signals.shape[1] - n_fft) // hop + 1
    frames = apply(_frames, signals, slides=(Slide(count, n_fft, hop),)) * window
    spectra = rfft(frames, norm="ortho" if normalized else None).swapaxes(1, 2)
    return cast(reshape_unchecked(spectra, (*x.shape[:-1], *spectra.shape[1:])), x.dtype)


@composite
def istft(
    x: TensorLike,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: TensorLike | None = None,
    center: bool = True,
    normalized: bool = False,
    *,
    length: int | None = None,
) -> Tensor:
    """The inverse of `stft` with the same settings, cut or padded to `length` if that is given.

    Raises `ArgumentError` if the windows leave a sample uncovered.
    """
    x = _spectra("istft", x, 2)
    n_fft, hop, window = _framing(wide := widen(x), n_fft, hop_length, win_length, window)
    *stack, bins, count, _ = x.shape
    if bins != n_fft // 2 + 1 or count < 1:
        raise ShapeError(
            f"expected shape (..., {n_fft // 2 + 1}, frames, 2) for n_fft {n_fft}, got {x.shape}"
        )
    spectra = reshape_unchecked(wide, (prod(stack), bins, count, 2)).swapaxes(1, 2)
    frames = irfft(spectra, n_fft, norm="ortho" if normalized else None) * window
    margin, end = n_fft // 2 if center else 0, n_fft + (count - 1) * hop
    length = end - 2 * margin if length is None else _counted("length", length)
    end = min(end, margin + length)
    squares = broadcast_unchecked(window * window, (1, count, n_fft))
    signals, overlap = (_overlap_add(each, hop, end)[:, margin:] for each in (frames, squares))
    check(
        ~(overlap.detach() < _LEAST_OVERLAP).any(),
        lambda: ArgumentError(
            "istft expects windows that cover every sample, but some have no weight; use "
            "center=True and a hop_length of at most half the window, in stft too"
        ),
    )
    return cast(
        reshape_unchecked(_resized(signals / overlap, -1, length), (*stack, length)), x.dtype
    )
