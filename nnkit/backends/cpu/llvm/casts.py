"""Conversions between dtypes, with NumPy's results."""

from llvmlite import ir

from nnkit.backends.cpu.llvm.vectors import Vector, bits_of, vector_type, where
from nnkit.backends.cpu.target import LANES, has_feature, is_x86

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
        nonzero: Vector = x != 0
        return nonzero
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
    """LLVM leaves a value out of range undefined, and that must never reach an index."""
    bits = 32 if bits_of(dtype) < 32 or dtype == "int32" else 64
    bound = 2.0 ** (bits - 1)
    whole = where(x.call("fabs") < bound, x, -bound).convert("fptosi", f"int{bits}")
    if dtype != "uint64":
        return whole
    large = (x >= bound) & (x < 2 * bound)
    return where(large, where(large, x, 0).convert("fptoui", dtype), whole.view(dtype))


def _from_bfloat16(x: Vector) -> Vector:
    shifted: Vector = x.convert("zext", "uint32") << 16
    return shifted.view("float32")


def _to_bfloat16(x: Vector) -> Vector:
    bits = x.view("uint32")
    to_nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return where(x != x, (bits >> 16) | 0x40, to_nearest_even).convert("trunc", "bfloat16")


def _converts_float16() -> bool:
    return has_feature("f16c") or not is_x86()


def _from_float16(x: Vector) -> Vector:
    if _converts_float16():
        halves = x.builder.bitcast(x.value, _FLOAT16)
        return Vector(x.builder, "float32", x.builder.fpext(halves, vector_type("float32")))
    bits = x.convert("zext", "uint32")
    scaled = ((bits & 0x7FFF) << 13).view("float32") * 2.0**112  # rebiases subnormals too
    size = where(scaled < 65536, scaled.view("uint32"), scaled.view("uint32") | 0x7F800000)
    signed: Vector = size | ((bits & 0x8000) << 16)
    return signed.view("float32")


def _to_float16(x: Vector) -> Vector:
    if _converts_float16():
        halves = x.builder.fptrunc(x.value, _FLOAT16)
        return Vector(x.builder, "float16", x.builder.bitcast(halves, vector_type("float16")))
    size = x.call("fabs")
    bits = size.view("uint32")
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    subnormal = (size + 0.5).view("uint32") - 0x3F000000  # the addition rounds it
    half = where(size < 2.0**-14, subnormal, where(size < 65536, normal, 0x7C00))
    signed: Vector = where(x != x, 0x7E00, half) | ((x.view("uint32") >> 16) & 0x8000)
    return signed.convert("trunc", "float16")
