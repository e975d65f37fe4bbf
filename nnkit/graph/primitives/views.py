"""Primitives that need no buffer: views, and `arange`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nnkit.graph.dtypes import INT64
from nnkit.graph.primitives.base import Array, Inferred, Kind, Primitive, Shaped


def _view(name: str, run: Callable[..., Array]) -> Primitive:
    def infer(x: Shaped, **params: Any) -> Inferred:
        weightless = np.broadcast_to(False, x.shape)
        return run(np, weightless, **params).shape, x.dtype

    return Primitive(name, Kind.VIEW, run, infer)


reshape = _view("reshape", lambda xp, x, shape: x.reshape(shape))
transpose = _view("transpose", lambda xp, x, axes: x.transpose(axes))
broadcast_to = _view("broadcast_to", lambda xp, x, shape: xp.broadcast_to(x, shape))
subarray = _view("subarray", lambda xp, x, key: x[key])

arange = Primitive(
    "arange",
    Kind.SOURCE,
    lambda xp, size: xp.arange(size, dtype=INT64),
    lambda size: ((size,), INT64),
)
