"""Tables of vectors that are looked up by index."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nnkit.autograd.tensor import Tensor
from nnkit.core.promotion import TensorLike
from nnkit.errors import ShapeError
from nnkit.fields import init
from nnkit.fields.tensors import Parameter
from nnkit.functional.arguments import require_choice
from nnkit.functional.embedding import (
    BAG_MODES,
    BagMode,
    embedding,
    embedding_bag,
    padding_row,
)
from nnkit.graph.primitives import Shape
from nnkit.modules.module import Module


@dataclass(frozen=True)
class _PaddedNormal:
    """Standard normal, with zeros in one row."""

    row: int

    def __call__(self, rng: np.random.Generator, shape: Shape) -> NDArray[Any]:
        values = init.Normal()(rng, shape)
        values[self.row] = 0
        return values


class _Table(Module):
    _tables = ("weight",)  # what `quantize` takes

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> None:
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = padding_row(padding_idx, num_embeddings)
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        reset = init.Normal() if self.padding_idx is None else _PaddedNormal(self.padding_idx)
        self.weight = Parameter((num_embeddings, embedding_dim), reset)

    @classmethod
    def from_pretrained(cls, embeddings: TensorLike, freeze: bool = True, **options: Any) -> Self:
        """A table that holds the matrix `embeddings`, and resets to it."""
        weight = Parameter.of(embeddings)
        if weight.ndim != 2:
            raise ShapeError(f"expected embeddings of shape (rows, width), got {weight.shape}")
        table = cls(weight.shape[0], weight.shape[1], **options)
        table.weight = weight
        return table.freeze() if freeze else table

    def _settings(self) -> dict[str, Any]:
        names = "padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse"
        return {name: getattr(self, name) for name in names}


class Embedding(_Table):
    """Gives each index its row of `weight`. The arguments are those of `F.embedding`.

    Rows start standard normal, and the one at `padding_idx` as zeros.
    """

    def forward(self, input: TensorLike) -> Tensor:
        return embedding(input, self.weight, **self._settings())


class EmbeddingBag(_Table):
    """Pools the rows of each bag of indices. The arguments are those of `F.embedding_bag`."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: BagMode = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> None:
        require_choice("mode", mode, BAG_MODES)
        shape = num_embeddings, embedding_dim
        super().__init__(*shape, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self,
        input: TensorLike,
        offsets: TensorLike | None = None,
        per_sample_weights: TensorLike | None = None,
    ) -> Tensor:
        return embedding_bag(
            input,
            self.weight,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            **self._settings(),
        )
