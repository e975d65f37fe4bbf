"""Counter-based randomness, written in tensor ops: the same bits on every device and compiled."""

from __future__ import annotations

import operator
import os
from math import prod

import numpy as np
import xxhash

from nnkit.autograd import edits
from nnkit.autograd.base import Empty
from nnkit.autograd.modes import untraced
from nnkit.autograd.ops.creation import arange, tensor
from nnkit.autograd.ops.shapes import Ints, as_shape, reshape_to
from nnkit.autograd.tensor import Tensor
from nnkit.autograd.variable import Variable
from nnkit.errors import ArgumentError
from nnkit.graph.dtypes import FLOAT32, UINT64

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15


class RandomStream(Variable):
    """A key and a counter. Each draw depends on those two alone, and advances the counter.

    `build`, `reset` and `load` give it its key. One that is used before then draws its own.
    """

    def __init__(self) -> None:
        super().__init__(Empty((2,), UINT64, "cpu"))

    def start(self, seed: int, name: str) -> Tensor:
        """The first state of the stream that is called `name` in a tree built from `seed`."""
        return tensor(np.array([derive_key(seed, name), 0], UINT64))

    def ensure_started(self) -> None:
        if self.is_empty:
            with untraced():
                seed = int.from_bytes(os.urandom(8)) if self is rng else draw_seed()
                self.assign(self.start(seed, ""))

    def next_key(self) -> Tensor:
        """64 fresh bits, on the CPU."""
        self.ensure_started()
        key, counter = self[0], self[1]
        self.assign(self + np.array([0, 1], UINT64))
        return _mix(key + counter * _GOLDEN_GAMMA)

    def uniform(self, shape: Ints, device: str = "cpu") -> Tensor:
        """float32 values in [0, 1)."""
        shape = as_shape(shape)
        positions = reshape_to(arange(prod(shape), device=device), shape)
        bits = _mix(self.next_key().to(device) + positions.to(UINT64) * _GOLDEN_GAMMA)
        return (bits >> 40).to("int32").to(FLOAT32) * 2.0**-24


def _mix(bits: Tensor) -> Tensor:
    """The output function of SplitMix64."""
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def derive_key(seed: int, name: str) -> int:
    return xxhash.xxh3_64_intdigest(f"{seed}:{name}".encode())


def as_seed(value: int) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentError(f"expected an integer seed, got {value!r}") from None


def draw_seed() -> int:
    return int(rng.next_key())


def seed(value: int) -> None:
    """Restarts `nn.rng`, from which unseeded builds and `F.dropout` draw."""
    edits.forbid_while_tracing("the seed")
    rng.assign(rng.start(as_seed(value), ""))


rng = RandomStream()
