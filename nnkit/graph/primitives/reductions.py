"""Primitives that collapse axes, which they keep at size 1."""

from collections.abc import Callable
from math import prod
from typing import Any

from nnkit.graph.dtypes import FLOAT32, FLOAT64
from nnkit.graph.primitives.base import Array, Axes, Inferred, Kind, Primitive, Shaped

LONGEST_FLOAT32_CHAIN = 256


def _reduction(name: str, run: Callable[..., Array]) -> Primitive:
    def infer(x: Shaped, axes: Axes) -> Inferred:
        return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)), x.dtype

    return Primitive(name, Kind.REDUCTION, run, infer)


def _sum(xp: Any, x: Array, axes: Axes) -> Array:
    # NumPy adds pairwise only along contiguous memory; elsewhere a long float32 sum drifts.
    if x.size > LONGEST_FLOAT32_CHAIN and x.dtype == FLOAT32:
        pairwise = x.flags.c_contiguous and axes[0] == x.ndim - len(axes)
        if not pairwise and prod(x.shape[axis] for axis in axes) > LONGEST_FLOAT32_CHAIN:
            return xp.sum(x, axes, FLOAT64, keepdims=True).astype(FLOAT32)
    return xp.sum(x, axes, x.dtype, keepdims=True)


def _prod(xp: Any, x: Array, axes: Axes) -> Array:
    wide = FLOAT64 if x.dtype == FLOAT32 else x.dtype  # so the order cannot decide an overflow
    return xp.prod(x, axes, wide, keepdims=True).astype(x.dtype)


reduce_sum = _reduction("sum", _sum)
reduce_prod = _reduction("prod", _prod)
reduce_max = _reduction("max", lambda xp, x, axes: xp.max(x, axes, keepdims=True))
reduce_min = _reduction("min", lambda xp, x, axes: xp.min(x, axes, keepdims=True))
