"""The range, moments and histogram of a tensor, in two passes over its blocks."""

import math
from typing import NamedTuple

import numpy as np

from nnkit.checkpoint.blocks import Block, Blockwise
from nnkit.checkpoint.comparing import widened

BINS = 12


class Statistics(NamedTuple):
    """Of the finite values, or NaN if there are none. The bins divide `min` to `max` evenly."""

    min: float
    max: float
    mean: float
    std: float
    nan: int
    infinite: int
    histogram: list[int]


@np.errstate(all="ignore")
def measure(tensor: Blockwise, again: Blockwise) -> Statistics:
    """Takes the same tensor twice, once for each pass."""
    low, high, nan, count = math.inf, -math.inf, 0, 0
    for values in map(widened, tensor.blocks()):
        nan += int(np.count_nonzero(np.isnan(values)))
        count += len(values := _finite(values))
        low, high = values.min(initial=low), values.max(initial=high)
    infinite, histogram = tensor.form.size - count - nan, np.zeros(BINS, np.int64)
    if not count:
        return Statistics(math.nan, math.nan, math.nan, math.nan, nan, infinite, [0] * BINS)

    # Places from 0 to 1 keep every sum within range, and lose nothing to a large offset.
    unit = max(abs(low), abs(high)) or 1.0
    width, total, squares = high / unit - low / unit, 0.0, 0.0
    for values in map(widened, again.blocks()):
        places = (_finite(values) / unit - low / unit) / (width or 1.0)
        total, squares = total + places.sum(), squares + np.square(places).sum()
        histogram += np.bincount(np.minimum((places * BINS).astype(int), BINS - 1), minlength=BINS)
    mean = (low / unit + total / count * width) * unit
    std = math.sqrt(max(squares / count - (total / count) ** 2, 0)) * width * unit
    return Statistics(
        float(low), float(high), float(mean), float(std), nan, infinite, histogram.tolist()
    )


def _finite(values: Block) -> Block:
    is_finite = np.isfinite(values)
    return values if is_finite.all() else values[is_finite]
