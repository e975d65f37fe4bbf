"""Elementwise primitives as CUDA C, with NumPy's results."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from nnkit.graph import primitives
from nnkit.graph.dtypes import BOOL, FLOAT32, FLOAT64, DType, is_floating, is_half
from nnkit.graph.primitives import FORMULAS, Primitive, digamma_by_reflection, floor_divmod

_WRAPPING = {"add": "+", "subtract": "-", "multiply": "*", "left_shift": "<<"}
_OPERATORS = {
    **_WRAPPING,
    "divide": "/",
    "right_shift": ">>",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
    "less": "<",
    "less_equal": "<=",
    "equal": "==",
    "not_equal": "!=",
}
_TEMPLATES = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _OPERATORS.items()},
    "copy": "{0}",
    "where": "{0} ? {1} : {2}",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0} == 0 ? 0 : {0}",
    "isfinite": "{0} - {0} == 0",
    "power": "pow({0}, {1})",
}
_FOR_FLOATS = {"negative": "-{0}", "absolute": "fabs({0})"}
_FOR_INTEGERS = {  # a signed overflow is undefined in C, and an unsigned one wraps
    **{name: f"uint64({{0}}) {symbol} uint64({{1}})" for name, symbol in _WRAPPING.items()},
    "negative": "0 - uint64({0})",
    "absolute": "{0} > 0 ? uint64({0}) : 0 - uint64({0})",
    "invert": "~{0}",
}
_FOR_BOOLS = {"invert": "!{0}", "absolute": "{0}"}


def computed_as(dtype: DType) -> str:
    """The C type in which values of `dtype` are held."""
    return "float32" if is_half(dtype) else dtype.name


def stored_as(dtype: DType) -> str:
    return "uint16" if is_half(dtype) else dtype.name


def loaded(element: str, dtype: DType) -> str:
    return f"from_{dtype}({element})" if is_half(dtype) else element


def to_store(value: str, dtype: DType) -> str:
    return f"to_{dtype}({value})" if is_half(dtype) else value


def converted(expression: str, dtype: DType) -> str:
    return loaded(to_store(f"{computed_as(dtype)}({expression})", dtype), dtype)


def extreme(dtype: DType, highest: bool) -> str:
    if is_floating(dtype):
        return f"bits_as<float32>({'0x7F800000' if highest else '0xFF800000'})"
    limits = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return f"{dtype}({limits[highest] % 2**64}ULL)"


def _operator(primitive: Primitive, reflected: bool = False) -> Any:
    return lambda *operands: apply(primitive, *operands[:: -1 if reflected else 1])


class Value:
    """A C variable. Its operators define others by `declare`, so formulas run on it as they are."""

    def __init__(self, name: str, dtype: DType, declare: Callable[[str, DType], Value]) -> None:
        self.name, self.dtype, self.declare = name, dtype, declare

    __add__, __radd__ = _operator(primitives.add), _operator(primitives.add, True)
    __sub__, __mul__ = _operator(primitives.subtract), _operator(primitives.multiply)
    __rtruediv__, __gt__ = _operator(primitives.divide, True), _operator(primitives.less, True)
    __and__, __xor__ = _operator(primitives.bitwise_and), _operator(primitives.bitwise_xor)
    __neg__, __abs__ = _operator(primitives.negative), _operator(primitives.absolute)
    __truediv__, __lt__ = _operator(primitives.divide), _operator(primitives.less)
    __eq__, __ne__ = _operator(primitives.equal), _operator(primitives.not_equal)
    __or__, __rshift__ = _operator(primitives.bitwise_or), _operator(primitives.right_shift)

    def view(self, dtype: str) -> Value:
        return self.declare(f"bits_as<{dtype}>({self.name})", np.dtype(dtype))


def _literal(number: float, dtype: DType) -> str:
    return f"{computed_as(dtype)}({number}{'ULL' * isinstance(number, int)})"


def apply(primitive: Primitive, *operands: Any, **params: Any) -> Value:
    """Declares the primitive's result. Python's numbers take the dtype of the last value."""
    model = [x for x in operands if isinstance(x, Value)][-1]
    dtype, name = model.dtype, primitive.name
    typed = SimpleNamespace(shape=(), dtype=dtype)
    result = primitive.infer(*[typed] * len(operands), **params)[1]
    if primitive in (*FORMULAS, primitives.floor_divide, primitives.remainder):
        wide = [Value(x.name, FLOAT32, x.declare) if is_half(x.dtype) else x for x in operands]
        if primitive in FORMULAS:
            value = primitive.run(_XP, *wide)
        else:
            value = floor_divmod(_XP, wide[0], wide[1], is_floating(dtype))[primitive]
        return model.declare(converted(value.name, result), result)
    if primitive is primitives.digamma:
        value = digamma_by_reflection(_XP, apply(primitives.cast, model, dtype=FLOAT64))
        return model.declare(converted(value.name, result), result)
    names = [x.name if isinstance(x, Value) else _literal(x, dtype) for x in operands]
    special = _FOR_FLOATS if is_floating(dtype) else _FOR_BOOLS if dtype == BOOL else _FOR_INTEGERS
    call = f"{name.replace('arc', 'a')}({', '.join(names)})"
    template = special.get(name) or _TEMPLATES.get("copy" if name == "cast" else name, call)
    return model.declare(converted(template.format(*names), result), result)


def inline(formula: Callable[[Any, Value], Value], variable: str, dtype: DType) -> str:
    """A formula of one C variable, as a single expression."""

    def nested(expression: str, dtype: DType) -> Value:
        return Value(f"({expression})", dtype, nested)

    return formula(_XP, nested(variable, dtype)).name


_XP = SimpleNamespace(
    **{name: partial(apply, x) for name, x in vars(primitives).items() if isinstance(x, Primitive)},
    fmod=lambda x, y: x.declare(f"fmod({x.name}, {y.name})", x.dtype),
    copysign=lambda x, y: x.declare(f"copysign({x.name}, {y.name})", x.dtype),
)
