"""What a primitive is. Each is registered under its name, by which graphs refer to it."""

from collections.abc import Callable
from enum import Enum
from functools import lru_cache
from importlib import import_module
from typing import Any, Protocol, TypeAlias

import numpy as np

from nnkit.errors import ShapeError
from nnkit.graph.dtypes import DType

Array: TypeAlias = Any  # of NumPy or CuPy
Shape: TypeAlias = tuple[int, ...]
Axes: TypeAlias = tuple[int, ...]
BasicKey: TypeAlias = tuple[Any, ...]  # integers, slices and None, then an Ellipsis
Inferred: TypeAlias = tuple[Shape, DType]


class Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> DType: ...


class Kind(Enum):
    """How the compiler treats a primitive."""

    SOURCE = "has no operands"
    VIEW = "changes only strides"
    ELEMENTWISE = "fuses with its neighbours"
    REDUCTION = "fuses with its neighbours, and keeps the reduced axes at size 1"
    OPAQUE = "has a kernel of its own"
    NAMED = "stands for a graph of other primitives, unless a backend takes it whole"


_registry: dict[str, "Primitive"] = {}


class Primitive:
    """`run(xp, *arrays, **params)` computes it; `infer(*operands, **params)` types the result.

    With no `run` given, it is the function of the same name in `xp`. If `infer` gives a list, the
    primitive has several results. `module` defines it, and is imported to unpickle a graph.
    """

    __slots__ = ("infer", "is_ufunc", "kind", "module", "name", "run")

    def __init__(
        self,
        name: str,
        kind: Kind,
        run: Callable[..., Array] | None,
        infer: Callable[..., Any],
        module: str = "nnkit.graph.pipeline",
    ) -> None:
        self.name, self.kind, self.infer, self.is_ufunc = name, kind, infer, run is None
        self.run = run or (lambda xp, *arrays: getattr(xp, name)(*arrays))
        self.module, _registry[name] = module, self

    def __reduce__(self) -> tuple[object, ...]:
        return primitive_named, (self.name, self.module)

    def __repr__(self) -> str:
        return self.name


def primitive_named(name: str, module: str) -> Primitive:
    import_module(module)
    return _registry[name]


@lru_cache(1024)
def broadcast_shapes(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise ShapeError(
            f"shapes {listed} do not broadcast: counted from the end, sizes must be equal or 1"
        ) from None
