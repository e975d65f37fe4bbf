"""Rotary position embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnkit.autograd.tensor import Tensor
from nnkit.core.promotion import TensorLike, as_tensor
from nnkit.errors import ArgumentError, OutOfRangeError, ShapeError
from nnkit.fields.tensors import Buffer
from nnkit.functional.arguments import require_counts, require_multiple
from nnkit.functional.rotary import rotary_embedding
from nnkit.graph.primitives import Shape
from nnkit.modules.module import Module
from nnkit.ops.bounds import checked_indices


class RotaryEmbedding(Module):
    """Turns the pairs of a head's `dim` features by angles that grow with the position.

    Pair `i` turns by `base ** (-2 * i / dim)` radians a position, or by `frequencies[i]`. It is
    features `i` and `i + dim / 2`, or two neighbours if `interleaved`. The table of cosines and
    sines is never saved, and stays in float32 or wider.
    """

    def __init__(
        self,
        dim: int,
        max_positions: int,
        base: float = 10000.0,
        interleaved: bool = False,
        frequencies: Sequence[float] | None = None,
    ) -> None:
        require_multiple("dim", dim, "a pair", 2)
        require_counts(max_positions=max_positions)
        if not base > 0:
            raise ArgumentError(f"expected a base above 0, got {base}")
        if frequencies is None:
            frequencies = [base ** (-i / dim) for i in range(0, dim, 2)]
        if len(frequencies) != dim // 2:
            raise ShapeError(f"expected {dim // 2} frequencies, got {len(frequencies)}")
        self.dim, self.max_positions, self.interleaved = dim, max_positions, interleaved
        rule = _Turns(tuple(map(float, frequencies)))
        self.table = Buffer(
            (max_positions, 2, dim // 2), rule, persistent=False, full_precision=True
        )

    def forward(self, x: TensorLike, positions: TensorLike | None = None) -> Tensor:
        """`x` is `(..., length, dim)`, and `positions` is `(length,)`: 0, 1, ... unless given.

        Positions `(batch, length)` go with the first axis of `x`, as in `(batch, heads, length,
        dim)`. Raises `OutOfRangeError` for a position that is not from 0 up to `max_positions`.
        """
        x = as_tensor(x, like=self.table)
        if x.ndim < 2:
            raise ShapeError(f"expected an input of shape (..., length, {self.dim}), got {x.shape}")
        if positions is not None:
            turns = self.table[self._checked(as_tensor(positions, like=x), x)]
        elif x.shape[-2] <= self.max_positions:
            turns = self.table[: x.shape[-2]]
        else:
            raise OutOfRangeError(
                f"expected a length up to max_positions={self.max_positions}, got shape {x.shape}"
            )
        return rotary_embedding(x, turns[..., 0, :], turns[..., 1, :], self.interleaved)

    def _checked(self, positions: Tensor, x: Tensor) -> Tensor:
        length = x.shape[-2]
        if x.ndim > 2 == positions.ndim and positions.shape in ((x.shape[0], length), (1, length)):
            positions = positions.reshape(positions.shape[0], *[1] * (x.ndim - 3), length)
        elif positions.ndim != 1 or positions.shape != (length,):
            raise ShapeError(
                f"expected positions (length,) or (batch, length) for an input (batch, ..., "
                f"length, dim) of shape {x.shape}; got {positions.shape}"
            )
        return checked_indices(positions, self.max_positions, "the rotary table", lowest=0)


@dataclass(frozen=True)
class _Turns:
    """The reset rule of the table. Its angles are float64, since they grow large."""

    frequencies: tuple[float, ...]

    def __call__(self, rng: np.random.Generator, shape: Shape) -> NDArray[Any]:
        angles = np.outer(np.arange(shape[0]), self.frequencies)
        return np.stack([np.cos(angles), np.sin(angles)], axis=1)
