"""Chooses the next tokens from their logits. It runs on the host, so no setting causes a trace."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nnkit as nn
from nnkit.errors import ArgumentError, PrecisionError
from nnkit.functional.arguments import require_counts


class Sampler:
    def __init__(
        self,
        temperature: float,
        top_k: int | None,
        top_p: float,
        seed: int | None,
        repetition_penalty: float = 1.0,
    ) -> None:
        if not 0 <= temperature < math.inf:
            raise ArgumentError(f"expected a finite temperature from 0, got {temperature}")
        if not 0 < top_p <= 1:
            raise ArgumentError(f"expected top_p above 0 and up to 1, got {top_p}")
        if not (
            isinstance(repetition_penalty, int | float | np.number)
            and 0 < repetition_penalty < math.inf
        ):
            raise ArgumentError(
                f"expected a repetition_penalty above 0, got {repetition_penalty!r}"
            )
        require_counts(top_k=1 if top_k is None else top_k)
        require_counts(0, seed=0 if seed is None else seed)
        self.temperature, self.top_k, self.top_p = temperature, top_k, top_p
        self.repetition_penalty = repetition_penalty
        if temperature:
            self._rng = np.random.default_rng(
                int(nn.random.integers(2**48)) if seed is None else seed
            )

    def __call__(self, logits: NDArray[Any]) -> NDArray[np.int64]:
        """One token for each row of `(batch, vocabulary)`."""
        if not np.isfinite(logits.max(axis=1)).all():
            raise PrecisionError(
                "the model's logits are NaN or infinite; if it is float16, use a wider dtype"
            )
        if not self.temperature:
            return np.asarray(logits.argmax(axis=1), np.int64)
        return np.array([self._draw(row) for row in logits], np.int64)

    def penalized(self, logits: NDArray[Any], seen: NDArray[np.bool_]) -> NDArray[Any]:
        """A penalty above 1 lowers the logits of the tokens that were seen, whatever their sign."""
        logits, repeats, penalty = logits.copy(), logits[seen], self.repetition_penalty
        logits[seen] = np.where(repeats < 0, repeats * penalty, repeats / penalty)
        return logits

    def candidates(self, logits: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The tokens that top-k and then top-p leave, and their relative probabilities.

        Of equal logits, the lower token counts as the likelier, as it does for greedy decoding.
        """
        tokens = np.arange(len(logits))
        if self.top_k is not None and self.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
            tokens = tokens[np.argsort(-logits[tokens], kind="stable")[: self.top_k]]
        with np.errstate(over="ignore"):  # a tiny temperature rightly gives -inf
            weights = np.exp((logits[tokens].astype(np.float64) - logits.max()) / self.temperature)
        if self.top_p == 1:
            return tokens, weights
        # Tokens below this weight hold less than 1 - top_p together, so they need no sorting.
        total = weights.sum()
        likely = np.flatnonzero(weights >= (1 - self.top_p) * total / len(weights))
        order = likely[np.argsort(-logits[tokens[likely]], kind="stable")]
        kept = order[: np.searchsorted(weights[order].cumsum(), self.top_p * total) + 1]
        return tokens[kept], weights[kept]

    def _draw(self, logits: NDArray[Any]) -> int:
        tokens, weights = self.candidates(logits)
        bounds = weights.cumsum()
        return int(tokens[np.searchsorted(bounds, (1 - self._rng.random()) * bounds[-1])])
