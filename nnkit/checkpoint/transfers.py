"""Moves tensors to and from a GPU a block at a time, so that the host never holds a whole one."""

from collections.abc import Iterator
from functools import partial

from nnkit.backends.devices import device_name, gpu_named
from nnkit.checkpoint.blocks import Block, Blockwise, Computed, hold, windows
from nnkit.graph.primitives import Array


def from_device(array: Array, name: str) -> Blockwise:
    """An array of any device, whose values are fetched only as its blocks are asked for."""
    held = hold(array, name)
    return held if array.device == "cpu" else Computed(held.form, partial(_downloaded, array))


def _downloaded(array: Array) -> Iterator[Block]:
    shapes = (shape for _, shape in windows(array.shape))
    return gpu_named(device_name(array)).download_blocks(array, shapes)


def to_gpu(tensor: Blockwise, device: str) -> Array:
    return gpu_named(device).upload_blocks(tensor.blocks(), tensor.form.shape, tensor.form.dtype)
