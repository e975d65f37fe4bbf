"""Dot-product instructions. Each lane adds to its sum the products of what its 32-bit word holds.

There is one emitter for each processor, and `target.py` says which to use.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from llvmlite import binding, ir

from nnkit.backends.cpu.llvm.builder import I32, Value, builder, call_llvm
from nnkit.backends.cpu.llvm.vectors import Vector
from nnkit.backends.cpu.target import LANES, dot_instructions

TOP_BITS = -0x7F7F7F80  # 0x80 in each byte of an int32

_SHORT = ir.IntType(16)

Emit: TypeAlias = Callable[..., Value]  # from the result's type and the operands


class _Bfloat(ir.Type):  # type: ignore[misc]
    """llvmlite has no class for it."""

    def _to_string(self) -> str:
        return "bfloat"


def _indices(start: int, count: int) -> Value:
    return ir.Constant(ir.VectorType(I32, count), list(range(start, start + count)))


def _by_register(emit: Emit, bits: int, element: Any, like: Vector, *operands: Vector) -> Vector:
    """Emits an instruction for each register. Operands but `like` are seen as `element`s."""
    lanes, results = bits // 32, []
    seen_as = ir.VectorType(element, bits // getattr(element, "width", 16))
    for start in range(0, LANES, lanes):
        parts = [builder.shuffle_vector(x.value, x.value, _indices(start, lanes)) for x in operands]
        given = [
            part if x is like else builder.bitcast(part, seen_as)
            for x, part in zip(operands, parts, strict=True)
        ]
        results.append(emit(ir.VectorType(like.value.type.element, lanes), *given))
    while len(results) > 1:
        pairs, lanes = zip(results[::2], results[1::2], strict=True), 2 * lanes
        results = [builder.shuffle_vector(x, y, _indices(0, lanes)) for x, y in pairs]
    return like.holding(results[0])


def _x86(name: str, bits: int, element: Any, sums: Vector, x: Vector, y: Vector) -> Vector:
    return _by_register(partial(call_llvm, f"llvm.x86.{name}"), bits, element, sums, sums, x, y)


def _arm(extension: str, instruction: str, sums: Vector, x: Vector, y: Vector) -> Vector:
    """As assembly: Numba also compiles each kernel, and aborts on a feature that LLVM missed."""

    def emit(result: Any, *operands: Value) -> Value:
        signature = ir.FunctionType(result, [each.type for each in operands])
        text = f".arch_extension {extension}\n{instruction}"
        return builder.asm(signature, text, "=w,0,w,w", operands, side_effect=False)

    binding.initialize_native_asmparser()
    return _by_register(emit, 128, I32, sums, sums, x, y)


def _sdot(sums: Vector, unsigned: Vector, signed: Vector) -> Vector:
    return _arm("dotprod", "sdot $0.4s, $2.16b, $3.16b", sums, unsigned ^ TOP_BITS, signed)


def _pmaddwd(sums: Vector, unsigned: Vector, signed: Vector) -> Vector:
    """On the even bytes and then the odd ones. `pmaddubsw` takes all at once, but saturates."""
    for shift in (8, 0):
        x, y = (_extended(each, shift, each is signed) for each in (unsigned, signed))
        sums = sums + _by_register(
            partial(call_llvm, "llvm.x86.avx2.pmadd.wd"), 256, _SHORT, sums, x, y
        )
    return sums


def _extended(words: Vector, shift: int, is_signed: bool) -> Vector:
    """Each 16 bits as the byte that `shift` moves to their top."""
    shorts = ir.VectorType(_SHORT, 2 * LANES)
    top = builder.shl(builder.bitcast(words.value, shorts), shorts([shift] * shorts.count))
    extended = (builder.ashr if is_signed else builder.lshr)(top, shorts([8] * shorts.count))
    return words.holding(builder.bitcast(extended, words.value.type))


def _portable(sums: Vector, unsigned: Vector, signed: Vector) -> Vector:
    for shift in range(0, 32, 8):
        sums = sums + ((unsigned >> shift) & 0xFF) * ((signed << (24 - shift)) >> 24)
    return sums


_EMITTERS: dict[str, Callable[[Vector, Vector, Vector], Vector]] = {
    "avx512bf16": partial(_x86, "avx512bf16.dpbf16ps.512", 512, _Bfloat()),
    "avx512vnni": partial(_x86, "avx512.vpdpbusd.512", 512, I32),
    "avxvnni": partial(_x86, "avx512.vpdpbusd.256", 256, I32),
    "avx2": _pmaddwd,
    "bf16": partial(_arm, "bf16", "bfdot $0.4s, $2.8h, $3.8h"),
    "dotprod": _sdot,
}


def dot_pairs(sums: Vector, x: Vector, y: Vector) -> Vector:
    """Two bfloat16 in each word, summed in float32. Denormals count as zero."""
    return _EMITTERS[str(dot_instructions("bfloat16"))](sums, x, y)


def dot_bytes(sums: Vector, unsigned: Vector, signed: Vector) -> Vector:
    """Four bytes in each word, summed in int32.

    Arm takes 128 from each unsigned byte and x86 does not. Starting from `cancelling` hides that.
    """
    return _EMITTERS.get(str(dot_instructions("int8")), _portable)(sums, unsigned, signed)


def cancelling(zero: int, *signed: Vector) -> Vector:
    """The sums to start from, so that the unsigned byte `zero` counts as 0 against these words."""
    sums, zeros = Vector.constant("int32", 0), Vector.constant("uint32", zero * 0x01010101)
    for words in signed:
        sums = dot_bytes(sums, zeros.view("int32"), words)
    return -sums
