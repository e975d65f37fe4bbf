"""Stores floating tensors as integers with scales: each value is about `integer * scale`."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from nnkit.backends.narrowing import misfit
from nnkit.backends.numpy_executor import quiet
from nnkit.checkpoint.blocks import Block, Blockwise, Computed, Meter, Progress, beside, hold
from nnkit.checkpoint.casting import as_floats
from nnkit.checkpoint.contents import Contents
from nnkit.checkpoint.files import PathLike
from nnkit.checkpoint.names import Patterns, picked
from nnkit.checkpoint.quantized import foreign_tensors
from nnkit.checkpoint.reader import Checkpoint
from nnkit.checkpoint.specs import spec_of
from nnkit.checkpoint.tools.output import Written, deliver, require_unquantized
from nnkit.checkpoint.tools.precision import needs_float32
from nnkit.checkpoint.writer import Size
from nnkit.errors import ArgumentError, CheckpointError, DTypeError, PrecisionError
from nnkit.graph.dtypes import FLOAT32, FLOAT64, DType, DTypeLike


@dataclass
class Loss:
    """The largest error of any value, and the norm of the errors over the norm of the values."""

    max_error: float = 0.0
    relative_error: float = 0.0


@dataclass
class Quantization(Written):
    """The `errors` of each tensor that was quantized, and why each other float was `kept`."""

    errors: dict[str, Loss]
    kept: dict[str, str]


def quantize(
    source: PathLike,
    target: PathLike,
    dtype: DTypeLike = "int8",
    *,
    per: str = "channel",
    axis: int = 0,
    multiplier: float | Mapping[str, float] | None = None,
    only: Patterns | None = None,
    keep: Patterns = (),
    max_shard_size: Size | None = None,
    key: str | None = None,
    verify: bool = True,
    progress: Progress | None = None,
) -> Quantization:
    """Streams `source` into `target` as int8 or int16. `nn.load` turns it back into floats.

    The largest magnitude `per` "tensor", or per "channel" along `axis`, becomes the largest
    integer. With a `multiplier`, or one for each pattern, the integers are `round(x * multiplier)`.
    Raises `PrecisionError`, and writes nothing, for a value that is not finite or does not fit,
    and `CheckpointError` for a model folder that another library has quantized.
    """
    integer = np.dtype(dtype).name if isinstance(dtype, np.dtype | type) else dtype
    if integer not in ("int8", "int16"):
        raise DTypeError(f"expected to quantize to int8 or int16, got {integer!r}")
    if per not in ("channel", "tensor"):
        raise ArgumentError(f'expected a scale per "channel" or per "tensor", got {per!r}')
    channels = axis if per == "channel" else None
    with Checkpoint(source, verify, key) as file:
        require_unquantized(
            file, "quantize", by_names=False
        )  # a config cannot describe two schemes
        contents, meter = as_floats(file.contents), Meter(progress)
        factors = _multipliers(contents, multiplier)
        chosen, kept = _choose(contents, only, keep, factors)
        scales = {name: f"{name}_scale" for name in chosen}
        if taken := set(scales.values()).intersection(contents.names()):
            raise CheckpointError(
                f"a scale needs the name {min(taken)!r}; rename that, or keep the tensor it scales"
            )
        measured = meter.watch({} if factors else {name: contents.tensors[name] for name in chosen})
        tensors, errors = meter.watch(contents.tensors), {name: Loss() for name in chosen}
        for name in chosen:
            tensor, wide = tensors[name], FLOAT64 if tensors[name].spec.bits == 64 else FLOAT32
            factor = factors[name] if factors else None
            if factor:
                scale = np.array(1 / factor, wide)
            else:
                scale = _fitted(measured[name], name, channels, integer, wide)
            blocks = partial(_rounded, tensor, name, scale, factor, integer, errors[name])
            tensors[name] = Computed(spec_of(integer, tensor.spec.shape), blocks)
            tensors[scales[name]] = hold(scale, name)
        contents = contents.replacing(tensors, scales=scales)
        written = deliver([file], target, contents, max_shard_size)
    return Quantization(**vars(written), errors=errors, kept=kept)


def _multipliers(
    contents: Contents, given: float | Mapping[str, float] | None
) -> dict[str, float] | None:
    if given is None:
        return None
    factors: dict[str, float] = {}
    for pattern, factor in (given if isinstance(given, Mapping) else {"*": given}).items():
        if not (isinstance(factor, int | float | np.number) and 1e-30 < factor < 1e30):
            raise ArgumentError(f"expected a multiplier between 1e-30 and 1e30, got {factor!r}")
        for name in sorted(contents.stored_names(picked(pattern, contents.names()))):
            if factors.setdefault(name, float(factor)) != factor:
                raise ArgumentError(f"two multipliers apply to {name!r}; narrow their patterns")
    return factors


def _choose(
    contents: Contents, only: Patterns | None, keep: Patterns, factors: dict[str, float] | None
) -> tuple[list[str], dict[str, str]]:
    floats = {name: x.spec for name, x in contents.tensors.items() if x.spec.is_floating}
    kept: dict[str, str] = {}
    if only is not None:
        wanted = contents.stored_names(picked(only, contents.names()))
        kept |= {name: "not chosen" for name in floats if name not in wanted}
    elif factors is None:  # biases and norms are small, and sensitive
        kept |= {name: "not a matrix" for name, spec in floats.items() if len(spec.shape) < 2}
    if factors is not None:
        kept |= {name: "no multiplier" for name in floats if name not in factors}
    kept |= {name: "8 bits already" for name, spec in floats.items() if spec.bits == 8}
    kept |= needs_float32(contents) | foreign_tensors(contents)
    kept |= dict.fromkeys(contents.stored_names(picked(keep, contents.names())), "asked for")
    if not (chosen := [name for name in floats if name not in kept]):
        raise ArgumentError("no tensor is left to quantize; choose floating ones with `only`")
    return chosen, {name: kept[name] for name in floats if name in kept}


def _fitted(tensor: Blockwise, name: str, axis: int | None, integer: str, wide: DType) -> Block:
    shape, top = tensor.spec.shape, np.iinfo(integer).max
    if axis is None or len(shape) < 2:
        peaks, others = np.zeros((), wide), None
    elif -len(shape) <= axis < len(shape):
        others = tuple(other for other in range(len(shape)) if other != axis % len(shape))
        peaks = np.zeros(
            [1 if x in others or not all(shape) else n for x, n in enumerate(shape)], wide
        )
    else:
        raise ArgumentError(f"{name!r} has shape {shape}, so it has no axis {axis}")
    for block, part in beside(tensor, peaks):
        if block.size:
            sizes = np.abs(quiet.run(block.astype, wide))
            np.maximum(part, sizes.max(others, keepdims=others is not None), out=part)
    if not np.isfinite(peaks).all():
        raise _unfit(name, peaks.max(), integer)
    scale = np.maximum(quiet.run(np.divide, peaks, top), np.finfo(wide).tiny)
    overflows = np.isinf(quiet.run(np.multiply, scale, top))
    return np.asarray(np.where(overflows, np.nextafter(scale, 0), scale))


def _rounded(
    tensor: Blockwise, name: str, scale: Block, factor: float | None, integer: str, loss: Loss
) -> Iterator[Block]:
    """Fills in `loss` as the blocks pass."""
    limits, errors, values = np.iinfo(integer), 0.0, 0.0
    unit = float(scale.max())  # keeps the squares within range
    for block, part in beside(tensor, scale):
        exact = quiet.run(block.astype, FLOAT64).reshape(block.shape or 1)
        steps = quiet.run(np.multiply, exact, factor) if factor else exact / part
        rounded = np.rint(steps)
        if not limits.min <= rounded.min(initial=0) <= rounded.max(initial=0) <= limits.max:
            fits = (rounded >= limits.min) & (rounded <= limits.max)
            raise _unfit(name, exact[~fits][0], integer)
        error = np.abs(quiet.run(np.multiply, rounded, part, dtype=part.dtype) - exact)
        loss.max_error = max(loss.max_error, float(error.max(initial=0)))
        errors += float(quiet.run(np.square, error / unit).sum())
        values += float(quiet.run(np.square, exact / unit).sum())
        loss.relative_error = math.sqrt(errors / values) if values else 0.0
        yield rounded.astype(integer).reshape(block.shape)


def _unfit(name: str, value: float, integer: str) -> PrecisionError:
    fix = "use a smaller multiplier" if math.isfinite(value) else "keep that tensor as it is"
    return misfit(f"{name!r:.200}", f"{value:g}", integer, fix)
