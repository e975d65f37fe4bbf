"""The generator that a reset rule draws from."""

from __future__ import annotations

from typing import Any

import numpy as np

from nnkit.fields.init import ResetRule
from nnkit.graph.primitives import Shape
from nnkit.interrupts import imported

# Making a generator costs five times as much as filling a small field, so they are reused.
_idle: list[np.random.Generator] = []
_ZEROS = (0, 0, 0, 0)


def run_rule(rule: ResetRule, key: int, shape: Shape) -> Any:
    """What `rule` makes of a new `Generator(Philox(key=key))`."""
    try:
        generator = _idle.pop()
    except IndexError:
        random = imported("numpy.random")  # which NumPy loads at first use
        generator = random.Generator(random.Philox(key=0))
    generator.bit_generator.state = {
        "bit_generator": "Philox",
        "state": {"counter": _ZEROS, "key": (key, 0)},
        "buffer": _ZEROS,
        "buffer_pos": len(_ZEROS),
        "has_uint32": 0,
        "uinteger": 0,
    }
    values = rule(generator, shape)
    _idle.append(generator)
    return values
