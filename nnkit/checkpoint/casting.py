"""Changes a tensor's dtype as its blocks pass, and turns quantized tensors back into floats."""

from collections.abc import Iterator

import numpy as np

from nnkit.backends.cpu.arrays import CPU, quiet
from nnkit.backends.cpu.large import LARGE, LARGE_CPU
from nnkit.checkpoint.blocks import Block, Blockwise, Computed, beside, whole
from nnkit.checkpoint.contents import Contents
from nnkit.checkpoint.forms import form_of
from nnkit.errors import PrecisionError
from nnkit.graph import primitives
from nnkit.graph.dtypes import FLOAT16, FLOAT32, DType, is_floating, is_half

# Loading the compiler takes as long as NumPy needs for about this many float16 elements. NumPy is
# fast enough at bfloat16 that a kernel gains nothing beside the reading and writing.
KERNELS_WIN_FROM = 1 << 26


def cast(tensor: Blockwise, dtype_name: str, name: str, total: int = 0) -> Blockwise:
    """Floats may round; anything else that would be lost raises `PrecisionError` as it is read.

    `total` counts the elements of all the tensors that are cast with this one.
    """
    if tensor.form.dtype_name == dtype_name:
        return tensor
    form = form_of(dtype_name, tensor.form.shape)
    natively = total >= KERNELS_WIN_FROM and {tensor.form.dtype, form.dtype} == {FLOAT16, FLOAT32}

    def blocks() -> Iterator[Block]:
        for block in tensor.blocks():
            yield cast_block(block, form.dtype, name, natively and block.size >= LARGE)

    return Computed(form, blocks)


def cast_block(block: Block, dtype: DType, name: str, natively: bool = False) -> Block:
    device, flat = LARGE_CPU if natively else CPU, block.reshape(-1)
    result: Block = device.run(primitives.cast, [flat], {"dtype": dtype})
    if not is_floating(dtype):
        lost = (result.astype(flat.dtype) != flat) | ((result < 0) != (flat < 0))
    elif is_finite(flat if is_half(flat.dtype) and dtype.itemsize > 2 else result):
        return result.reshape(block.shape)
    else:
        result = quiet.run(flat.astype, dtype)  # a kernel may give NaN other bits
        lost = quiet.run(np.isfinite, flat) & ~quiet.run(np.isfinite, result)
    if lost.any():
        raise PrecisionError(
            f"{name!r:.200} holds {flat[lost][0]}, which does not fit {dtype}; "
            "keep it in a wider dtype"
        )
    return result.reshape(block.shape)


def is_finite(flat: Block) -> bool:
    if not is_half(flat.dtype):
        return bool(quiet.run(np.isfinite, flat).all())
    infinity = 0x7C00 if flat.dtype == FLOAT16 else 0x7F80  # NumPy is slow on 16-bit floats
    positive, negative = flat.view(np.int16).max(initial=0), flat.view(np.uint16).max(initial=0)
    return bool(positive < infinity and negative < 0x8000 + infinity)


def dequantized(tensor: Blockwise, scale: Blockwise) -> Blockwise:
    def blocks() -> Iterator[Block]:
        for block, factor in beside(tensor, whole(scale)):
            yield np.asarray(quiet.run(np.multiply, block, factor, dtype=factor.dtype))

    return Computed(form_of(scale.form.dtype_name, tensor.form.shape), blocks)


def as_floats(contents: Contents) -> Contents:
    """With the values that its quantized tensors stand for, and without their scales."""
    scales, tensors = contents.manifest.scales or {}, contents.tensors
    restored = {name: dequantized(tensors[name], tensors[scale]) for name, scale in scales.items()}
    return contents.replacing({**tensors, **restored}, scales=None).without({*scales.values()})
