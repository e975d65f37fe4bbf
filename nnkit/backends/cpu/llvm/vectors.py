"""`Vector`: sixteen values of one dtype. Its operators emit vector instructions.

Kernels compute on these throughout, so their speed never hangs on a compiler's vectorizer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir

from nnkit.backends.cpu.target import LANES

Builder: TypeAlias = Any  # llvmlite has no type annotations
Value: TypeAlias = Any

INDEX = ir.IntType(64)
LANE_INDEX = ir.IntType(32)
_FLOATS = {"float32": ir.FloatType(), "float64": ir.DoubleType()}


def bits_of(dtype: str) -> int:
    return 1 if dtype == "bool" else int(dtype.lstrip("abfilnotu"))


def element_type(dtype: str) -> Any:
    """16-bit floats are carried as their bits, and widened for arithmetic."""
    return _FLOATS.get(dtype) or ir.IntType(bits_of(dtype))


def vector_type(dtype: str) -> Any:
    return ir.VectorType(element_type(dtype), LANES)


def call_llvm(builder: Builder, name: str, result: Any, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def least(builder: Builder, x: Value, y: Value) -> Value:
    return call_llvm(builder, "llvm.smin.i64", INDEX, x, y)


def type_suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _arithmetic(floating: str | None, integer: str | None, reflected: bool = False) -> Any:
    def operator(self: Vector, other: Vector | float) -> Vector:
        emit = getattr(self.builder, str(floating if self.is_floating else integer))
        operands = self.value, self.like(other).value
        return self.holding(emit(*operands[:: -1 if reflected else 1]))

    return operator


def _comparison(symbol: str) -> Any:
    def operator(self: Vector, other: Vector | float) -> Vector:
        if self.is_floating:
            kind = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        else:
            kind = "icmp_signed" if self.is_signed else "icmp_unsigned"
        result = getattr(self.builder, kind)(symbol, self.value, self.like(other).value)
        return Vector(self.builder, "bool", result)

    return operator


class Vector:
    def __init__(self, builder: Builder, dtype: str, value: Value) -> None:
        self.builder, self.dtype, self.value = builder, dtype, value
        self.is_floating, self.is_signed = "float" in dtype, dtype.startswith("int")
        self.bits = bits_of(dtype)

    @classmethod
    def constant(cls, builder: Builder, dtype: str, values: Sequence[float] | float) -> Vector:
        listed = values if isinstance(values, Sequence) else [values] * LANES
        return cls(builder, dtype, ir.Constant(vector_type(dtype), list(listed)))

    @classmethod
    def repeat(cls, builder: Builder, dtype: str, scalar: Value) -> Vector:
        first = builder.insert_element(ir.Constant(vector_type(dtype), None), scalar, LANE_INDEX(0))
        return cls(builder, dtype, first).shuffle([0] * LANES)

    def holding(self, value: Value) -> Vector:
        return Vector(self.builder, self.dtype, value)

    def like(self, other: Vector | float) -> Vector:
        return (
            other if isinstance(other, Vector) else Vector.constant(self.builder, self.dtype, other)
        )

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", reflected=True)
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __truediv__, __rtruediv__ = _arithmetic("fdiv", None), _arithmetic("fdiv", None, reflected=True)
    __and__ = _arithmetic(None, "and_")
    __or__ = _arithmetic(None, "or_")
    __xor__ = _arithmetic(None, "xor")
    __lshift__ = _arithmetic(None, "shl")
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(
        _comparison, ("<", "<=", ">", ">=", "==", "!=")
    )

    def __rshift__(self, other: Vector | float) -> Vector:
        shift = self.builder.ashr if self.is_signed else self.builder.lshr
        return self.holding(shift(self.value, self.like(other).value))

    def __neg__(self) -> Vector:
        return (
            self.holding(self.builder.fneg(self.value)) if self.is_floating else self.like(0) - self
        )

    def __abs__(self) -> Vector:
        return self.call("fabs") if self.is_floating else where(self < 0, -self, self)

    def __invert__(self) -> Vector:
        return self.holding(self.builder.not_(self.value))

    def call(self, function: str, *others: Vector | float) -> Vector:
        """One of LLVM's functions whose operands and result all have this type."""
        name = f"llvm.{function}.{type_suffix(self.value.type)}"
        operands = [self.like(other).value for other in (self, *others)]
        return self.holding(call_llvm(self.builder, name, self.value.type, *operands))

    def reduce(self, operation: str) -> Vector:
        """One of LLVM's reductions, in every lane. The extremes of floats must hold no NaN."""
        name = f"llvm.vector.reduce.{operation}.{type_suffix(self.value.type)}"
        element = self.value.type.element
        start = {"fadd": [-0.0], "fmul": [1.0]}.get(operation, [])
        operands = [*map(element, start), self.value]
        result = call_llvm(self.builder, name, element, *operands)
        if self.is_floating:
            result.fastmath.add("reassoc" if start else "nnan")
        return Vector.repeat(self.builder, self.dtype, result)

    def multiply_add(self, factor: Vector | float, term: Vector | float) -> Vector:
        """With one rounding, where the processor can."""
        result: Vector = (
            self.call("fmuladd", factor, term) if self.is_floating else self * factor + term
        )
        return result

    def convert(self, instruction: str, dtype: str) -> Vector:
        emit = getattr(self.builder, instruction)
        return Vector(self.builder, dtype, emit(self.value, vector_type(dtype)))

    def view(self, dtype: str) -> Vector:
        return self.convert("bitcast", dtype)

    def shuffle(self, picks: Sequence[int], other: Vector | None = None) -> Vector:
        """Picks from 16 on are lanes of `other`."""
        mask = Vector.constant(self.builder, "int32", picks).value
        return self.holding(self.builder.shuffle_vector(self.value, (other or self).value, mask))


def where(condition: Vector, x: Vector | float, y: Vector | float) -> Vector:
    model = x if isinstance(x, Vector) else y
    assert isinstance(model, Vector)
    return model.holding(
        model.builder.select(condition.value, model.like(x).value, model.like(y).value)
    )


def unless_any(unusual: Vector, quick: Vector, general: Callable[[], Vector]) -> Vector:
    """`quick`; or, in the rare case that any lane is unusual, what `general` then computes."""
    builder = quick.builder
    flag, before = builder.extract_element(unusual.reduce("or").value, LANE_INDEX(0)), builder.block
    with builder.if_then(flag, likely=False):
        slow, inside = where(unusual, general(), quick).value, builder.block
    merged = builder.phi(slow.type)
    merged.add_incoming(quick.value, before)
    merged.add_incoming(slow, inside)
    return quick.holding(merged)


def first_lanes(builder: Builder, count: Value) -> Vector:
    """True in the first `count` lanes."""
    bounded = least(builder, count, INDEX(LANES))
    limit = Vector.repeat(builder, "int32", builder.trunc(bounded, LANE_INDEX))
    mask: Vector = limit > Vector.constant(builder, "int32", range(LANES))
    return mask


@contextmanager
def rolled_loop(builder: Builder, start: Value, stop: Value, step: Value) -> Iterator[Value]:
    """Runs at least once. Unrolling would only cost time to compile, and spill registers."""
    before, body = builder.block, builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(INDEX)
    index.add_incoming(start, before)
    yield index
    following, after = builder.add(index, step, flags=["nsw"]), builder.append_basic_block()
    index.add_incoming(following, builder.block)
    back = builder.cbranch(builder.icmp_signed("<", following, stop), body, after)
    hints = builder.module.add_metadata([body.name])  # a loop's hints begin with themselves
    hints.operands = hints, builder.module.add_metadata(["llvm.loop.unroll.disable"])
    back.set_metadata("llvm.loop", hints)
    builder.position_at_end(after)
