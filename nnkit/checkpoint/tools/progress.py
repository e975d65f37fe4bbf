"""Tells a caller how far a tool has come."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TypeAlias

from nnkit.checkpoint.blocks import Block, Blockwise, Computed

Progress: TypeAlias = Callable[[int, int], object]  # bytes done, and bytes in all


class Meter:
    """Counts the bytes that pass through the tensors which it watches."""

    def __init__(self, progress: Progress | None) -> None:
        self._progress, self._done, self._total = progress, 0, 0

    def watch(self, tensors: Mapping[str, Blockwise]) -> dict[str, Blockwise]:
        """The same tensors, each of which is expected to be read once more."""
        if self._progress is None:
            return dict(tensors)
        self._total += sum(tensor.spec.nbytes for tensor in tensors.values())
        return {
            name: Computed(tensor.spec, partial(self._blocks, tensor, self._progress))
            for name, tensor in tensors.items()
        }

    def _blocks(self, tensor: Blockwise, progress: Progress) -> Iterator[Block]:
        for block in tensor.blocks():
            yield block
            self._done += block.nbytes
            progress(self._done, self._total)
