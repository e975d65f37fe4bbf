"""Runs one primitive on NumPy arrays."""

import threading
from collections.abc import Sequence
from contextvars import Context
from typing import Any

import numpy as np

from nnkit.graph.primitives import Array, Primitive


class _Quiet(threading.local):
    """A context in which NumPy gives NaN and infinity without a warning, as kernels do.

    Entering a ready-made context costs a twentieth of what `np.errstate` does.
    """

    def __init__(self) -> None:
        self.run = Context().run
        self.run(np.seterr, all="ignore")


quiet = _Quiet()


class Cpu:
    name = "cpu"

    def run(self, primitive: Primitive, arrays: Sequence[Array], params: dict[str, Any]) -> Array:
        result = quiet.run(primitive.run, np, *arrays, **params)
        return result if type(result) is np.ndarray else np.asarray(result)

    def upload(self, array: Array) -> Array:
        return array

    def download(self, array: Array) -> Array:
        return array

    def adopt(self, producer: Any) -> Array:
        return np.from_dlpack(producer)


CPU = Cpu()
