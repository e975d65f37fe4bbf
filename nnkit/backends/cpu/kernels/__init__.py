"""What kernel source may call. Importing this imports Numba, so only a cache miss does."""

from typing import Any

import numba
from numba import extending

from nnkit.backends.cpu.kernels import matmul, rows, scheduler, sparse
from nnkit.backends.cpu.llvm import memory
from nnkit.backends.cpu.llvm.intrinsics import OPTIONS, numba_vector
from nnkit.backends.cpu.llvm.nests import emit_loops
from nnkit.backends.cpu.llvm.vectors import INDEX
from nnkit.graph.dtypes import NAMES

_SIGNATURE = numba.int64(*[numba.int64] * 4)
_VOCABULARY: dict[str, Any] = {
    **{name: numba_vector(name) for name in NAMES},
    **{
        name: getattr(module, name)
        for module in (matmul, memory, rows, scheduler, sparse)
        for name in module.__all__
    },
}


def translate(source: str) -> tuple[str, str]:
    """Optimized LLVM text for a `kernel`, or for a nest of `loops`; and its name there."""
    if source.startswith("def loops"):
        kernel = _calling_loops(source)
    else:
        namespace = {"__name__": __name__, **_VOCABULARY}
        exec(source, namespace)  # made of nnkit's own names and numbers; no user text reaches it
        kernel = namespace["kernel"]
    compiled = numba.cfunc(_SIGNATURE, **OPTIONS)(kernel)
    return compiled.inspect_llvm(), compiled.native_name


def _calling_loops(source: str) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emit_loops(source, builder, *arguments)
        return INDEX(0)

    loops = extending.intrinsic(lambda context, a, b, c, d: (_SIGNATURE, lower))
    return lambda a, b, c, d: loops(a, b, c, d)
