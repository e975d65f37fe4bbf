"""What kernel source may call. Importing this imports Numba, so only a cache miss does."""

from typing import Any

import numba

from nnkit.backends.cpu.library import matmul, memory, rows, scheduler, ufuncs
from nnkit.backends.cpu.library.lifting import OPTIONS, lanes_type, lifted
from nnkit.graph.dtypes import NAMES

_VOCABULARY: dict[str, Any] = {
    **{name: lanes_type(name) for name in NAMES},
    **{name: lifted(function) for name, function in ufuncs.BY_NAME.items()},
    **{
        name: getattr(module, name)
        for module in (matmul, memory, rows, scheduler)
        for name in module.__all__
    },
}


def translate(source: str) -> tuple[str, str]:
    """Optimized LLVM text for the function `kernel` in `source`, and its name there."""
    namespace = {"__name__": __name__, **_VOCABULARY}
    exec(source, namespace)  # made of nnkit's own names and numbers; no user text reaches it
    compiled = numba.cfunc("int64(int64, int64, int64, int64)", **OPTIONS)(namespace["kernel"])
    return compiled.inspect_llvm(), compiled.native_name
