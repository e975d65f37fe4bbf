"""Counter-based randomness, written in tensor ops: the same bits on every device and compiled."""

from __future__ import annotations

import operator
import os

import numpy as np
import xxhash

from nnkit.autograd.tensor import Tensor
from nnkit.autograd.variable import Variable
from nnkit.core import edits
from nnkit.core.conversion import cast, move
from nnkit.core.dispatch import apply
from nnkit.core.modes import modes, untraced
from nnkit.core.storage import Empty
from nnkit.core.tape import Op
from nnkit.core.views import basic_slice
from nnkit.errors import ArgumentError
from nnkit.graph import primitives
from nnkit.graph.dtypes import FLOAT64, INT64, UINT64, DType, working_dtype
from nnkit.ops.creation import positions_in, tensor

_splitmix = Op(primitives.splitmix)
_ONE_DRAW = Tensor.wrap(np.array([0, 1], UINT64))
_chosen_key: list[int] = []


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

    def draw(self, device: str = "cpu") -> Tensor:
        """Advances the stream, and gives the state that `random_bits` makes this draw from."""
        self.ensure_started()
        state = self.detach()
        self._write(state + _ONE_DRAW)
        for example in modes.trace.examples if modes.trace else ():
            state = bits_at(state, example)
        return move(state, device)


def random_bits(state: Tensor, like: Tensor, round: int = 0) -> Tensor:
    """64 bits for each element of `like`. Each round of one draw gives others."""
    key = apply(_splitmix, basic_slice(state, (0, ...)), basic_slice(state, (1, ...)))
    return bits_at(key + round if round else key, cast(positions_in(like), UINT64))


def bits_at(key: Tensor, counters: Tensor) -> Tensor:
    """64 bits for each counter, from the sequence that `key` names. Both are uint64."""
    return apply(_splitmix, key, counters)


def unit_interval(bits: Tensor, dtype: DType) -> Tensor:
    """Values in [0, 1) from random bits, as finely spaced as float32 or float64 allows."""
    kept, whole = (53, INT64) if dtype == FLOAT64 else (24, np.dtype(np.int32))
    return cast(cast(bits >> 64 - kept, whole), working_dtype(dtype)) * 2.0**-kept


def derive_key(seed: int, name: str) -> int:
    return xxhash.xxh3_64_intdigest(f"{seed}:{name}".encode())


def as_seed(value: int) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentError(f"expected an integer seed, got {value!r}") from None


def draw_seed() -> int:
    return int(random_bits(rng.draw(), tensor(0)))


def seed(value: int) -> None:
    """Restarts `nn.rng`, from which unseeded builds and `F.dropout` draw."""
    edits.forbid_while_tracing("the seed")
    rng.assign(rng.start(as_seed(value), ""))
    _chosen_key[:] = rng.tolist()[:1]


def is_seeded() -> bool:
    """Whether `nn.rng` has the key that `seed` gave it. A load may have brought another."""
    return not rng.is_empty and rng._data[:1].tolist() == _chosen_key


rng = RandomStream()
"""The stream of `nn.random` and unseeded builds, and the default one of `F.dropout`."""
