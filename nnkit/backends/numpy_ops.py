"""Runs one primitive on NumPy arrays."""

import threading
from collections.abc import Callable, Sequence
from contextvars import Context
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from nnkit.graph.primitives import Array, Primitive, Shape

# A context in which NumPy gives NaN and infinity without a warning, as kernels do. Entering one
# costs a twentieth of what `np.errstate` does.
_silenced = Context()
_silenced.run(np.seterr, all="ignore")
fresh_quiet = _silenced.copy


class _Quiet(threading.local):
    """Such a context, for C functions only: a signal handler could not enter it again."""

    def __init__(self) -> None:
        self.run = fresh_quiet().run


quiet = _Quiet()


def _broadcast_to(x: Array, shape: Shape) -> Array:
    if not x.shape:  # the usual case: a number, or the gradient of a total
        return np.ndarray(shape, x.dtype, np.asarray(x), 0, (0,) * len(shape))
    if not (x.size and x.flags.c_contiguous):
        return np.broadcast_to(x, shape)
    strides = [0] * (len(shape) - x.ndim)
    for size, stride in zip(x.shape, x.strides):  # noqa: B905 (`strict` is slow)
        strides.append(stride if size > 1 else 0)
    return np.ndarray(shape, x.dtype, x, 0, strides)


# NumPy, less the Python wrappers that cost more than the work on a small array.
_QUICK = {
    "sum": np.add.reduce,
    "prod": np.multiply.reduce,
    "max": np.maximum.reduce,
    "min": np.minimum.reduce,
}
_XP = SimpleNamespace(**{**vars(np), **_QUICK, "broadcast_to": _broadcast_to})


@cache
def on_numpy(primitive: Primitive) -> Callable[..., Array]:
    """The primitive as a function of arrays. For no axes, it may give a NumPy scalar."""
    function: Callable[..., Array]
    function = getattr(np, primitive.name) if primitive.is_ufunc else partial(primitive.run, _XP)
    return function


class Cpu:
    name = "cpu"

    def run(self, primitive: Primitive, arrays: Sequence[Array], params: dict[str, Any]) -> Array:
        result = fresh_quiet().run(on_numpy(primitive), *arrays, **params)
        return result if type(result) is np.ndarray else np.asarray(result)

    def upload(self, array: Array) -> Array:
        return array

    def download(self, array: Array) -> Array:
        return array

    def adopt(self, producer: Any) -> Array:
        return np.from_dlpack(producer)


CPU = Cpu()
