"""The few operations that everything else is written in.

A primitive is defined once, against an array namespace `xp` that is NumPy or CuPy. Operands arrive
with their dtypes already unified. The compiler derives kernels from the same definitions: an
elementwise primitive is a NumPy function's name.
"""

from nnkit.graph.primitives.base import *  # noqa: F403
from nnkit.graph.primitives.elementwise import *  # noqa: F403
from nnkit.graph.primitives.linalg import *  # noqa: F403
from nnkit.graph.primitives.opaque import *  # noqa: F403
from nnkit.graph.primitives.reductions import *  # noqa: F403
from nnkit.graph.primitives.views import *  # noqa: F403
