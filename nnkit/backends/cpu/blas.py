"""SciPy's BLAS, for native code to call from the pool's threads."""

from contextlib import ContextDecorator
from functools import cache
from typing import Any

from nnkit.backends.capsules import open_capsule
from nnkit.backends.cpu.locks import fork_safe_lock
from nnkit.graph.dtypes import FLOAT32, DType


@cache
def gemm_address(dtype: DType) -> int:
    from scipy.linalg import cython_blas

    return open_capsule(cython_blas.__pyx_capi__["sgemm" if dtype == FLOAT32 else "dgemm"])[1]


@cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


class _SingleThreaded(ContextDecorator):
    """Holds BLAS to one thread while any plan is using it: two pools are slower than one thread.

    The setting is the whole process's, so the last plan to leave restores it.
    """

    def __init__(self) -> None:
        self._lock, self._users = fork_safe_lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit = _libraries().limit(limits=1)
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.restore_original_limits()


single_threaded = _SingleThreaded()
