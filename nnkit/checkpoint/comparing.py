"""Compares the values of two tensors of one shape, whatever their dtypes."""

from collections.abc import Iterator

import numpy as np

from nnkit.checkpoint.blocks import Block, Blockwise, as_bytes


def widened(block: Block) -> Block:
    """A flat array of float64, or of complex128."""
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return block.astype(
            np.complex128 if block.dtype.kind == "c" else np.float64, copy=False
        ).reshape(-1)


def unlike_blocks(first: Blockwise, second: Blockwise) -> Iterator[tuple[Block, Block]]:
    """The pairs of blocks that are not the same bytes of the same dtype, flat."""
    for x, y in zip(first.blocks(), second.blocks(), strict=True):
        if x.dtype != y.dtype or not np.array_equal(as_bytes(x), as_bytes(y)):
            yield x.reshape(-1), y.reshape(-1)


def unequal(x: Block, y: Block) -> Block:
    """Where two flat blocks differ. NaN equals NaN, and integers are compared exactly."""
    if not (x.dtype.kind in "biu" and y.dtype.kind in "biu"):
        x, y = widened(x), widened(y)
    differs: Block = (x != y) & ((x == x) | (y == y))
    return differs


def are_equal(first: Blockwise, second: Blockwise) -> bool:
    if first is second:
        return True
    if not are_comparable(first, second):
        return False
    return not any(unequal(x, y).any() for x, y in unlike_blocks(first, second))


def are_identical(first: Blockwise, second: Blockwise) -> bool:
    """Bit for bit."""
    return first.spec.label == second.spec.label and not any(unlike_blocks(first, second))


def are_comparable(first: Blockwise, second: Blockwise) -> bool:
    x, y = first.spec, second.spec
    return x.shape == y.shape and (x.code == y.code or not (x.packed or y.packed))
