"""Where a field's first value came from, if a program that is run again gets the same one."""

import os
from typing import NamedTuple, TypeAlias

import numpy as np
import xxhash

from nnkit.autograd.tensor import Tensor
from nnkit.checkpoint.files import PathLike
from nnkit.core.storage import Empty, Quantized, Storage
from nnkit.graph.ir import Node
from nnkit.graph.primitives import Array

Place: TypeAlias = tuple[int, str]

_EXCERPT = 64


class Origin(NamedTuple):
    """Later training or editing leaves it as it is."""

    excerpt: Array  # a few of the values
    draw: int | None  # which draw of `nn.rng` gave the seed, if the build had none
    file: Place | None  # that it was loaded from

    @classmethod
    def of(
        cls, data: Storage, draw: int | None = None, file: Place | None = None
    ) -> "Origin | None":
        """Neighbouring values, so that only one page of a mapped file is read."""
        if type(data) is Empty or type(data) is Node:
            return None
        data = data.integers if type(data) is Quantized else data
        start = max(data.size - _EXCERPT, 0) // 2
        if type(data) is not np.ndarray:
            excerpt = Tensor.wrap(data).flatten()[start : start + _EXCERPT].numpy()
        else:
            excerpt = data.flat[start : start + _EXCERPT] if data.size > _EXCERPT else data.copy()
        return tuple.__new__(cls, (excerpt, draw, file))  # twice as fast as `cls`, once per field

    def digest(self) -> str:
        """Hashes the excerpt in float32, since last float64 bits may depend on the processor."""
        with np.errstate(over="ignore"):
            return xxhash.xxh3_64_hexdigest(self.excerpt.astype(np.float32).tobytes())


def place_of(path: PathLike) -> Place:
    """A file's folder and name. The folder is hashed, since a pickled model keeps its origins."""
    folder, name = os.path.split(path)
    return xxhash.xxh3_64_intdigest(os.fsencode(os.path.realpath(folder))), name
