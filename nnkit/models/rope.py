"""The rotary frequencies that a config's `rope_theta` and `rope_scaling` stand for."""

from typing import Any

import numpy as np

from nnkit.errors import ArgumentError
from nnkit.models.config import without

_NEEDS = {
    "default": [],
    "linear": ["factor"],
    "llama3": ["factor", "high_freq_factor", "low_freq_factor", "original_max_position_embeddings"],
}


def frequencies(head_dim: int, theta: float, scaling: dict[str, Any] | None) -> list[float]:
    """In radians a position, for each pair of features."""
    scaling = scaling or {}
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    numbers = without(scaling, "rope_type", "type")
    if kind not in list(_NEEDS):
        raise ArgumentError(f"rope_scaling of type {kind!r} is not implemented, only {[*_NEEDS]}")
    is_positive = all(isinstance(x, int | float) and x > 0 for x in (theta, *numbers.values()))
    if sorted(numbers) != _NEEDS[kind] or not is_positive:
        raise ArgumentError(
            f"expected a positive rope_theta, and rope_scaling of type {kind!r} with the positive "
            f"numbers {_NEEDS[kind]}; got {theta} and {numbers}"
        )
    plain = theta ** (-np.arange(0, head_dim, 2) / head_dim)
    scaled = plain / numbers.get("factor", 1)
    if kind == "llama3":  # pairs that turn often within the original length keep their frequency
        turns = plain * numbers["original_max_position_embeddings"] / (2 * np.pi)
        kept = np.interp(turns, [numbers["low_freq_factor"], numbers["high_freq_factor"]], [0, 1])
        scaled = kept * plain + (1 - kept) * scaled
    return [float(frequency) for frequency in scaled]
