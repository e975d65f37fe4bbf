"""The hand-written kernels, and the translation of any kernel's source to LLVM IR.

Importing this imports Numba, so only a cache miss does.
"""

from typing import Any

import numba

from nnkit.backends.cpu.kernels import (
    matmul,
    microkernels,
    quantized,
    recast,
    rows,
    scheduler,
    sparse,
    triangular,
)
from nnkit.backends.cpu.llvm import memory, nests
from nnkit.backends.cpu.llvm.intrinsics import OPTIONS, NumbaVector, intrinsic
from nnkit.graph.dtypes import NAMES

_SIGNATURE = numba.int64(*[numba.int64] * 4)
_MODULES = matmul, memory, microkernels, quantized, recast, rows, scheduler, sparse, triangular
_VOCABULARY = {name: getattr(module, name) for module in _MODULES for name in module.__all__}
_VOCABULARY |= {name: NumbaVector(name) for name in NAMES}


def translate(source: str) -> tuple[str, str]:
    """Optimized LLVM IR for a `kernel`, or for a nest of `loops`; and its name there."""
    if source.startswith("def loops"):
        loops = intrinsic(_defined(source, "loops", nests.VOCABULARY))

        def kernel(a: int, b: int, c: int, d: int) -> int:
            loops(a, b, c, d)
            return 0
    else:
        kernel = _defined(source, "kernel", _VOCABULARY)
    compiled = numba.cfunc(_SIGNATURE, **OPTIONS)(kernel)
    return compiled.inspect_llvm(), compiled.native_name


def _defined(source: str, name: str, vocabulary: dict[str, Any]) -> Any:
    namespace = {**vocabulary, "__name__": __name__}
    exec(source, namespace)  # made of nnkit's own names and numbers; no user text reaches it
    return namespace[name]
