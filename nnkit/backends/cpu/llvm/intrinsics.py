"""Lets Numba code call functions that emit instructions."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numba
from llvmlite import ir
from numba import extending
from numba.extending import models, register_model

from nnkit.backends.cpu.llvm.vectors import INDEX, Builder, Value, Vector, vector_type

# No allocation and no exceptions, so that the machine code needs nothing of Numba's runtime.
OPTIONS = {"error_model": "numpy", "_nrt": False, "forceinline": True}


class NumbaVector(numba.types.Type):  # type: ignore[misc]
    def __init__(self, dtype_name: str) -> None:
        super().__init__(f"lanes<{dtype_name}>")
        self.dtype_name = dtype_name


@register_model(NumbaVector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: object, kind: NumbaVector) -> None:
        super().__init__(manager, kind, vector_type(kind.dtype_name))


numba_vector = cache(NumbaVector)


def inlined(function: Callable[..., Any]) -> Any:
    """A plain Numba function that kernels may call. Inlined early, it is optimized only once."""
    return numba.njit(inline="always", **OPTIONS)(function)


def intrinsic(emit: Callable[..., Any]) -> Any:
    """Makes `emit` callable from Numba code.

    It is given `Vector`, dtype names, and 64-bit integer values, after the builder if it asks for
    one. It returns `Vector`, an integer value, or None.
    """
    parameters = dict(inspect.signature(emit).parameters)
    wants_builder = parameters.pop("builder", None) is not None

    def run(builder: Builder, kinds: Sequence[Any], values: Sequence[Value]) -> Any:
        arguments = [_unpack(builder, *pair) for pair in zip(kinds, values, strict=True)]
        return emit(builder, *arguments) if wants_builder else emit(*arguments)

    def lower(context: Any, builder: Builder, signature: Any, values: Sequence[Value]) -> Value:
        result = run(builder, signature.args, values)
        return context.get_dummy_value() if result is None else getattr(result, "value", result)

    def define(context: Any, *kinds: Any) -> Any:
        # The result's type is found by emitting once into a module that is thrown away.
        scratch = ir.Function(ir.Module(), ir.FunctionType(INDEX, []), "scratch")
        blanks = [
            ir.Constant(
                vector_type(kind.dtype_name) if isinstance(kind, NumbaVector) else INDEX, None
            )
            for kind in kinds
        ]
        result = run(ir.IRBuilder(scratch.append_basic_block()), kinds, blanks)
        kind = numba.void if result is None else numba.int64
        kind = numba_vector(result.dtype) if isinstance(result, Vector) else kind
        return kind(*(numba.int64 if _is_integer(x) else x for x in kinds)), lower

    names = ["context", *parameters]
    positional = inspect.Parameter.POSITIONAL_OR_KEYWORD
    define.__signature__ = inspect.Signature([inspect.Parameter(n, positional) for n in names])  # type: ignore[attr-defined]
    return extending.intrinsic(define)


def _is_integer(kind: object) -> bool:
    return isinstance(kind, numba.types.Integer | numba.types.Boolean)


def _unpack(builder: Builder, kind: Any, value: Value) -> object:
    if isinstance(kind, NumbaVector):
        return Vector(builder, kind.dtype_name, value)
    return value if _is_integer(kind) else kind.instance_type.dtype_name
