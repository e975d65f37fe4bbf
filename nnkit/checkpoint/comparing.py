"""The difference and the mean of tensors of one shape, for files and for trees alike."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from operator import iadd
from typing import Any, NamedTuple

import numpy as np

from nnkit.checkpoint.blocks import Block, Blockwise, as_bytes
from nnkit.errors import ArgumentError, Error
from nnkit.graph.dtypes import DType, promote


def widened(block: Block) -> Block:
    """A flat array of float64, or of complex128."""
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return block.astype(
            np.complex128 if block.dtype.kind == "c" else np.float64, copy=False
        ).reshape(-1)


def unlike_blocks(first: Blockwise, second: Blockwise) -> Iterator[tuple[Block, Block]]:
    """The pairs of blocks that are not the same bytes of the same dtype, flat."""
    for x, y in zip(first.blocks(), second.blocks(), strict=True):
        if x.dtype != y.dtype or not np.array_equal(as_bytes(x), as_bytes(y)):
            yield x.reshape(-1), y.reshape(-1)


class Gap(NamedTuple):
    """How many values differ, the `largest` distance, and the two values that lie so far apart."""

    number: int = 0
    largest: float = 0.0
    first: Any = None
    second: Any = None


def require_tolerances(**tolerances: float) -> None:
    for name, tolerance in tolerances.items():
        if not tolerance >= 0:
            raise ArgumentError(f"expected tolerances of 0 or more, got {name}={tolerance}")


@np.errstate(all="ignore")
def gap_between(first: Blockwise, second: Blockwise, rtol: float = 0.0, atol: float = 0.0) -> Gap:
    """Floats differ if they lie more than `atol + rtol * abs(first)` apart, and NaN equals NaN.

    Integers and bools are compared exactly.
    """
    number, worst = 0, Gap()
    for x, y in unlike_blocks(first, second):
        if x.dtype.kind in "biu" and y.dtype.kind in "biu":  # float64 would round them
            steps = x.astype(np.uint64) - y.astype(np.uint64)
            differs, distances = x != y, np.where(x > y, steps, -steps)
            if x.dtype != y.dtype:  # an int64 and a uint64 may lie more than 2**64 apart
                distances = np.where((x < 0) != (y < 0), abs(widened(x) - widened(y)), distances)
        else:
            x, y = widened(x), widened(y)
            differs, distances = (x != y) & ((x == x) | (y == y)), abs(x - y)
            if rtol or atol:
                differs &= ~((distances <= atol + rtol * abs(x)) & np.isfinite(distances))
        if count := int(np.count_nonzero(differs)):
            at = np.where(differs, distances, False).argmax()  # the first NaN, if there is one
            if not (number and (math.isnan(worst.largest) or distances[at] <= worst.largest)):
                worst = Gap(0, float(distances[at]), x.item(at), y.item(at))
            number += count
    return worst._replace(number=number)


def are_equal(first: Blockwise, second: Blockwise) -> bool:
    return first is second or (
        are_comparable(first, second) and not gap_between(first, second).number
    )


def are_identical(first: Blockwise, second: Blockwise) -> bool:
    """Whether two tensors agree bit for bit."""
    return first.spec.label == second.spec.label and not any(unlike_blocks(first, second))


def are_comparable(first: Blockwise, second: Blockwise) -> bool:
    x, y = first.spec, second.spec
    return x.shape == y.shape and (x.code == y.code or not (x.packed or y.packed))


def dtype_of_mean(name: str, versions: Sequence[Blockwise], failure: type[Error]) -> DType | None:
    """The widest of their dtypes, or None if they have no mean and the first stands for all.

    Raises `failure` if those differ, unless they are counters of one element.
    """
    first, *others = versions
    # float8 and integers may be quantized, and then a mean would ignore their scales.
    if all(x.spec.is_floating and x.spec.bits > 8 for x in versions):
        return reduce(promote, [x.spec.dtype for x in versions])
    if first.spec.size > 1 and not all(are_equal(first, other) for other in others):
        raise failure(
            f"{name!r:.200} is {first.spec}, which has no mean, and differs between the sources; "
            "give it the same values in all, or drop it"
        )
    return None


def weighted_mean(values: Iterable[Any], weights: Sequence[float]) -> Any:
    """The mean of float64 arrays or tensors. Weights are scaled exactly, so no sum overflows."""
    exponent = math.frexp(sum(weights))[1]
    shares = [math.ldexp(weight, -exponent) for weight in weights]
    terms = (value * share for value, share in zip(values, shares, strict=True) if share)
    return reduce(iadd, terms) / sum(shares)
