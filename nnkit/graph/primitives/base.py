"""What a primitive is. Each is registered under its name, by which graphs refer to it."""

from collections.abc import Callable
from enum import Enum
from importlib import import_module
from operator import is_
from typing import Any, Protocol, TypeAlias

from nnkit.errors import ShapeError
from nnkit.graph.dtypes import DType
from nnkit.graph.sizes import identical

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


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = shapes[0] if shapes else ()
    for shape in shapes[1:]:
        if shape and shape is not result:
            sizes = list(shape if len(shape) > len(result) else result)
            for axis in range(-min(len(shape), len(result)), 0):
                first, second = result[axis], shape[axis]
                # A symbol is compared with 1 only as a last resort, so that it may be 1 too.
                if first is second or identical(second, 1):
                    sizes[axis] = first
                elif identical(first, 1) or first == second or first == 1:
                    sizes[axis] = second
                elif second == 1:
                    sizes[axis] = first
                else:
                    raise ShapeError(
                        f"shapes {' and '.join(map(str, shapes))} do not broadcast: counted from "
                        "the end, sizes must be equal or 1"
                    )
            is_same = len(sizes) == len(result) and all(map(is_, sizes, result))
            result = result if is_same else tuple(sizes)
    return result


def was_broadcast(size: int, result: int) -> bool:
    """True of 1 beside any symbol, even one that happens to be 1, so that it needs no guard."""
    return not identical(size, result) and (identical(size, 1) or size != result)


def broadcast_axes(shape: Shape, result: Shape) -> Axes:
    """Those of `result` along which `shape` was repeated."""
    padded = (1,) * (len(result) - len(shape)) + shape
    return tuple([n for n, size in enumerate(padded) if was_broadcast(size, result[n])])
