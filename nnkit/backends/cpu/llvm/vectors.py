"""SIMD vectors of sixteen lanes, whose operators emit vector instructions.

Kernels compute on these throughout, so their speed never depends on an auto-vectorizer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir

from nnkit.backends.cpu.llvm.builder import (
    I32,
    Int,
    Scalar,
    Value,
    builder,
    call_llvm,
    i64,
    least,
    phi,
)
from nnkit.backends.cpu.target import LANES

_Operator: TypeAlias = Callable[["Vector", "Vector | float"], "Vector"]

_FLOATS = {"float32": ir.FloatType(), "float64": ir.DoubleType()}


def bits_of(dtype: str) -> int:
    return 1 if dtype == "bool" else int(dtype.lstrip("abfilnotu"))


def element_type(dtype: str) -> Any:
    """16-bit floats are carried as their bits, and widened for arithmetic."""
    return _FLOATS.get(dtype) or ir.IntType(bits_of(dtype))


def vector_type(dtype: str) -> Any:
    return ir.VectorType(element_type(dtype), LANES)


def type_suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _arithmetic(floating: str | None, integer: str | None, reflected: bool = False) -> _Operator:
    def operator(self: Vector, other: Vector | float) -> Vector:
        emit = getattr(builder, str(floating if self.is_floating else integer))
        operands = self.value, self.like(other).value
        return self.holding(emit(*operands[:: -1 if reflected else 1]))

    return operator


def _comparison(symbol: str) -> _Operator:
    def operator(self: Vector, other: Vector | float) -> Vector:
        if self.is_floating:
            kind = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        else:
            kind = "icmp_signed" if self.is_signed else "icmp_unsigned"
        return Vector("bool", getattr(builder, kind)(symbol, self.value, self.like(other).value))

    return operator


class Vector:
    def __init__(self, dtype: str, value: Value) -> None:
        self.dtype, self.value = dtype, value
        self.is_floating, self.is_signed = "float" in dtype, dtype.startswith("int")
        self.bits = bits_of(dtype)

    @classmethod
    def constant(cls, dtype: str, values: Sequence[float] | float) -> Vector:
        listed = values if isinstance(values, Sequence) else [values] * LANES
        return cls(dtype, ir.Constant(vector_type(dtype), list(listed)))

    @classmethod
    def repeat(cls, dtype: str, scalar: Value) -> Vector:
        first = builder.insert_element(ir.Constant(vector_type(dtype), None), scalar, I32(0))
        return cls(dtype, first).shuffle([0] * LANES)

    @classmethod
    def of(cls, scalar: Int) -> Vector:
        return cls.repeat("int64", i64(scalar))

    def lane(self, index: int) -> Value:
        return builder.extract_element(self.value, I32(index))

    def bitmask(self) -> Scalar:
        """A bit for each lane of a boolean vector."""
        return Scalar(builder.bitcast(self.value, ir.IntType(LANES)))

    def holding(self, value: Value) -> Vector:
        return Vector(self.dtype, value)

    def like(self, other: Vector | float) -> Vector:
        return other if isinstance(other, Vector) else Vector.constant(self.dtype, other)

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", reflected=True)
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __truediv__, __rtruediv__ = _arithmetic("fdiv", None), _arithmetic("fdiv", None, reflected=True)
    __and__, __or__ = _arithmetic(None, "and_"), _arithmetic(None, "or_")
    __xor__, __lshift__ = _arithmetic(None, "xor"), _arithmetic(None, "shl")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_comparison, ("==", "!="))  # type: ignore[assignment]

    def __rshift__(self, other: Vector | float) -> Vector:
        shift = builder.ashr if self.is_signed else builder.lshr
        return self.holding(shift(self.value, self.like(other).value))

    def __neg__(self) -> Vector:
        return self.holding(builder.fneg(self.value)) if self.is_floating else self.like(0) - self

    def __abs__(self) -> Vector:
        return self.call("fabs") if self.is_floating else where(self < 0, -self, self)

    def __invert__(self) -> Vector:
        return self.holding(builder.not_(self.value))

    def call(self, function: str, *others: Vector | float) -> Vector:
        """One of LLVM's functions whose operands and result all have this type."""
        name = f"llvm.{function}.{type_suffix(self.value.type)}"
        operands = [self.like(other).value for other in (self, *others)]
        return self.holding(call_llvm(name, self.value.type, *operands))

    def reduce(self, operation: str) -> Vector:
        """One of LLVM's reductions, in every lane. The extremes of floats must hold no NaN."""
        name = f"llvm.vector.reduce.{operation}.{type_suffix(self.value.type)}"
        element = self.value.type.element
        start = {"fadd": [-0.0], "fmul": [1.0]}.get(operation, [])
        operands = [*map(element, start), self.value]
        result = call_llvm(name, element, *operands)
        if self.is_floating:
            result.fastmath.add("reassoc" if start else "nnan")
        return Vector.repeat(self.dtype, result)

    def multiply_add(self, factor: Vector | float, term: Vector | float) -> Vector:
        """A fused multiply-add, where the processor can."""
        return self.call("fmuladd", factor, term) if self.is_floating else self * factor + term

    def convert(self, instruction: str, dtype: str) -> Vector:
        emit = getattr(builder, instruction)
        return Vector(dtype, emit(self.value, vector_type(dtype)))

    def view(self, dtype: str) -> Vector:
        return self.convert("bitcast", dtype)

    def shuffle(self, picks: Sequence[int], other: Vector | None = None) -> Vector:
        """An index from 16 on picks a lane of `other`."""
        mask = Vector.constant("int32", picks).value
        return self.holding(builder.shuffle_vector(self.value, (other or self).value, mask))


def where(condition: Vector, x: Vector | float, y: Vector | float) -> Vector:
    model = x if isinstance(x, Vector) else y
    assert isinstance(model, Vector)
    return model.holding(builder.select(condition.value, model.like(x).value, model.like(y).value))


def transposed(square: Sequence[Vector]) -> list[Vector]:
    """Each of four perfect shuffles rotates an element's index by one bit."""
    half = LANES // 2
    zips = [[start + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for start in (0, half)]
    for _ in range(LANES.bit_length() - 1):
        square = [square[n].shuffle(picks, square[n + half]) for n in range(half) for picks in zips]
    return list(square)


def unless_any(unusual: Vector, quick: Vector, general: Callable[[], Vector]) -> Vector:
    """`quick`; or, in the rare case that any lane is unusual, what `general` then computes."""
    before = builder.block
    with builder.if_then(unusual.reduce("or").lane(0), likely=False):
        slow = where(unusual, general(), quick).value, builder.block
    return quick.holding(phi((quick.value, before), slow))


def first_lanes(count: Int) -> Vector:
    """A mask that is true in the first `count` lanes."""
    limit = Vector.repeat("int32", builder.trunc(least(count, LANES).value, I32))
    return limit > Vector.constant("int32", range(LANES))
