"""Symbolic sizes: numbers that record their arithmetic, so that one trace serves many shapes.

Each has the value that it has in the call being traced, and so can answer any question. The answer
becomes a *guard*, which later calls must satisfy. Whatever needs a real number *fixes* the value.
"""

from nnkit.graph.sizes.numbers import *  # noqa: F403
from nnkit.graph.sizes.solver import Guard as Guard
from nnkit.graph.sizes.unguarded import *  # noqa: F403
