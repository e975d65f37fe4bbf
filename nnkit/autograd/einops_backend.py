"""A backend for einops, which finds one among the subclasses of its `AbstractBackend`.

It is registered as soon as both libraries are loaded, and neither imports the other.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

from nnkit.core.modes import modes
from nnkit.core.storage import TensorBase
from nnkit.ops.einsum import einsum
from nnkit.ops.joining import concatenate, stack

_BACKENDS = "einops._backends"


class _Backend:
    """It also serves the proxies for NumPy arrays in a trace, which stay arrays."""

    framework_name = "nnkit"

    def is_appropriate_type(self, x: object) -> bool:
        return isinstance(x, TensorBase)

    def is_float_type(self, x: TensorBase) -> bool:
        return x.is_floating

    def shape(self, x: TensorBase) -> Sequence[int]:
        """einops hashes a tuple for its cache, which would fix the sizes of a trace."""
        return x.shape if modes.trace is None else list(x.shape)

    def add_axes(self, x: Any, n_axes: int, pos2len: Mapping[int, int]) -> Any:
        x = x[tuple(None if axis in pos2len else slice(None) for axis in range(n_axes))]
        if not x.is_weak:
            return x.broadcast_to([pos2len.get(axis, size) for axis, size in enumerate(x.shape)])
        for axis, size in pos2len.items():
            x = x.repeat(size, axis=axis)
        return x

    def stack_on_zeroth_dimension(self, tensors: Sequence[Any]) -> Any:
        return _fitting(stack, tensors)(tensors)

    def concat(self, tensors: Sequence[Any], axis: int) -> Any:
        return _fitting(concatenate, tensors)(tensors, axis)

    def einsum(self, pattern: str, *tensors: Any) -> Any:
        return _fitting(einsum, tensors)(pattern, *tensors)


def _fitting(op: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """The op, or NumPy's of that name if all operands are arrays."""
    return getattr(np, op.__name__) if all(isinstance(x, np.ndarray) for x in operands) else op


def _register(backends: Any) -> None:
    ours = type("NnkitBackend", (_Backend, backends.AbstractBackend), {})()
    # It goes first, since NumPy's backend would take a proxy for an array.
    first = {ours.framework_name: ours}
    backends._loaded_backends = first | backends._loaded_backends | first


class _ImportHook:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != _BACKENDS:
            return None
        later = [
            x for x in sys.meta_path[sys.meta_path.index(self) :][1:] if hasattr(x, "find_spec")
        ]
        spec: Any = next(filter(None, (x.find_spec(name, path, target) for x in later)), None)
        if spec is not None:
            spec.loader = _RegisteringLoader(spec.loader)
        return spec  # type: ignore[no-any-return]


class _RegisteringLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _register(module)


def install() -> None:
    if _BACKENDS in sys.modules:
        _register(import_module(_BACKENDS))  # which waits, if another thread is importing it
    else:
        sys.meta_path.insert(0, _ImportHook())
