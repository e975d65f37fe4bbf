"""Changes a tensor's dtype as its blocks pass, and turns quantized tensors back into floats."""

from collections.abc import Iterator

import numpy as np

from nnkit.backends.devices import kernels_allowed
from nnkit.backends.numpy_ops import quiet
from nnkit.checkpoint.blocks import Block, Blockwise, Computed, beside, whole
from nnkit.checkpoint.contents import Contents
from nnkit.checkpoint.specs import spec_of
from nnkit.errors import PrecisionError
from nnkit.graph.dtypes import FLOAT16, FLOAT32, DType, is_floating, is_half
from nnkit.interrupts import uninterrupted

# Loading the compiler takes as long as NumPy needs for about this many float16 elements. NumPy is
# fast enough at bfloat16 that a kernel gains nothing beside the reading and writing.
KERNELS_WIN_FROM = 1 << 26
_FEW = 1 << 13  # NumPy casts as many in the time of one native call


def cast(tensor: Blockwise, dtype_name: str, name: str, total: int = 0) -> Blockwise:
    """Floats may round; anything else that would be lost raises `PrecisionError` as it is read.

    `total` counts the elements of all the tensors that are cast with this one.
    """
    if tensor.spec.dtype_name == dtype_name:
        return tensor
    spec = spec_of(dtype_name, tensor.spec.shape)
    is_slow = {tensor.spec.dtype, spec.dtype} == {FLOAT16, FLOAT32}
    natively = is_slow and total >= KERNELS_WIN_FROM and spec.size >= _FEW and kernels_allowed()

    def blocks() -> Iterator[Block]:
        for block in tensor.blocks():
            if natively:
                yield from cast_natively([name], [block], [np.empty(block.shape, spec.dtype)])
            else:
                yield cast_block(block, spec.dtype, name)

    return Computed(spec, blocks)


def cast_natively(names: list[str], sources: list[Block], results: list[Block]) -> list[Block]:
    """`cast_block` of each source, in one pass where `recast` serves."""
    with uninterrupted():
        from nnkit.backends.cpu.recast import recast  # brings in LLVM

    for at in recast(sources, results):  # an overflow, or a NaN that NumPy gives other bits
        results[at] = cast_block(sources[at], results[at].dtype, names[at])
    return results


def cast_block(block: Block, dtype: DType, name: str) -> Block:
    result: Block = quiet.run(block.astype, dtype, "C")
    if not is_floating(dtype):
        lost = (result.astype(block.dtype) != block) | ((result < 0) != (block < 0))
    elif _is_finite(block if is_half(block.dtype) and dtype.itemsize > 2 else result):
        return result
    else:
        lost = quiet.run(np.isfinite, block) & ~quiet.run(np.isfinite, result)
        lost |= quiet.run(np.isinf, block) & ~quiet.run(np.isinf, result)  # most float8 has none
    if lost.any():
        raise PrecisionError(
            f"{name!r:.200} holds {block[lost][0]}, which does not fit {dtype}; "
            "keep it in a wider dtype"
        )
    return result


def _is_finite(block: Block) -> bool:
    if not is_half(block.dtype):
        return bool(quiet.run(np.isfinite, block).all())
    infinity = 0x7C00 if block.dtype == FLOAT16 else 0x7F80  # NumPy is slow on 16-bit floats
    positive, negative = block.view(np.int16).max(initial=0), block.view(np.uint16).max(initial=0)
    return bool(positive < infinity and negative < 0x8000 + infinity)


def dequantized(tensor: Blockwise, scale: Blockwise) -> Blockwise:
    def blocks() -> Iterator[Block]:
        for block, factor in beside(tensor, whole(scale)):
            yield np.asarray(quiet.run(np.multiply, block, factor, dtype=factor.dtype))

    return Computed(spec_of(scale.spec.dtype_name, tensor.spec.shape), blocks)


def as_floats(contents: Contents) -> Contents:
    """With the values that its quantized tensors stand for, and without their scales."""
    scales, tensors = contents.manifest.scales or {}, contents.tensors
    restored = {name: dequantized(tensors[name], tensors[scale]) for name, scale in scales.items()}
    return contents.replacing({**tensors, **restored}, scales=None).without({*scales.values()})
