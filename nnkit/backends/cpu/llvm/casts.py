"""Conversions between dtypes, with NumPy's results."""

from types import SimpleNamespace

from llvmlite import ir

from nnkit.backends.cpu.llvm.builder import builder
from nnkit.backends.cpu.llvm.vectors import Vector, bits_of, vector_type, where
from nnkit.backends.cpu.target import LANES, has_feature, is_x86
from nnkit.graph.primitives.elementwise import bfloat16_bits

HALVES = ("float16", "bfloat16")
_FLOAT16 = ir.VectorType(ir.HalfType(), LANES)


def cast(x: Vector, dtype: str) -> Vector:
    if x.dtype == dtype:
        return x
    if x.dtype in HALVES:
        return cast(_from_bfloat16(x) if x.dtype == "bfloat16" else _from_float16(x), dtype)
    if dtype in HALVES:
        return (_to_bfloat16 if dtype == "bfloat16" else _to_float16)(cast(x, "float32"))
    if dtype == "bool":
        return x != 0
    wider = bits_of(dtype) > x.bits
    if "float" in dtype and x.is_floating:
        return x.convert("fpext" if wider else "fptrunc", dtype)
    if "float" in dtype:
        return x.convert("sitofp" if x.is_signed else "uitofp", dtype)
    if x.is_floating:
        return cast(_truncate(x, dtype), dtype)
    if bits_of(dtype) == x.bits:
        return x.view(dtype)
    return x.convert(("sext" if x.is_signed else "zext") if wider else "trunc", dtype)


def _truncate(x: Vector, dtype: str) -> Vector:
    """Float to integer. Out of range, LLVM's gives poison, which must never reach an index."""
    bits = 32 if bits_of(dtype) < 32 or dtype == "int32" else 64
    bound = 2.0 ** (bits - 1)
    whole = where(x.call("fabs") < bound, x, -bound).convert("fptosi", f"int{bits}")
    if dtype != "uint64":
        return whole
    large = (x >= bound) & (x < 2 * bound)
    return where(large, where(large, x, 0).convert("fptoui", dtype), whole.view(dtype))


def _from_bfloat16(x: Vector) -> Vector:
    return (x.convert("zext", "uint32") << 16).view("float32")


def _to_bfloat16(x: Vector) -> Vector:
    bits: Vector = bfloat16_bits(SimpleNamespace(where=where), x)
    return bits.convert("trunc", "bfloat16")


def _converts_float16() -> bool:
    return has_feature("f16c") or not is_x86()


def _from_float16(x: Vector) -> Vector:
    if _converts_float16():
        halves = builder.bitcast(x.value, _FLOAT16)
        return Vector("float32", builder.fpext(halves, vector_type("float32")))
    bits = x.convert("zext", "uint32")
    scaled = ((bits & 0x7FFF) << 13).view("float32") * 2.0**112  # rebiases subnormals too
    size = where(scaled < 65536, scaled.view("uint32"), scaled.view("uint32") | 0x7F800000)
    return (size | ((bits & 0x8000) << 16)).view("float32")


def _to_float16(x: Vector) -> Vector:
    if _converts_float16():
        halves = builder.fptrunc(x.value, _FLOAT16)
        return Vector("float16", builder.bitcast(halves, vector_type("float16")))
    size = x.call("fabs")
    bits = size.view("uint32")
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    subnormal = (size + 0.5).view("uint32") - 0x3F000000  # the addition rounds it
    half = where(size < 2.0**-14, subnormal, where(size < 65536, normal, 0x7C00))
    signed = where(x != x, 0x7E00, half) | ((x.view("uint32") >> 16) & 0x8000)
    return signed.convert("trunc", "float16")
