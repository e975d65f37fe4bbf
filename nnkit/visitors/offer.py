"""What a file or a state dict offers to a tree, under the names that the tree will look for."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from nnkit.autograd.dlpack import from_dlpack
from nnkit.autograd.operands import as_plain
from nnkit.autograd.ops.creation import tensor
from nnkit.autograd.tensor import Tensor
from nnkit.checkpoint import Checkpoint
from nnkit.checkpoint.manifest import Manifest
from nnkit.errors import ArgumentError, CheckpointError
from nnkit.graph.dtypes import FLOAT32, UINT64, DType, is_supported


class Stored(NamedTuple):
    kind: Literal["tensor", "scalar", "stream"]
    name: str  # as the source spells it


class Offer:
    """`names` holds every name that can be asked for; `stored` leaves out further names of ties."""

    def __init__(self, arrays: Mapping[str, Any], rename: Mapping[str, str] | None) -> None:
        self._arrays = arrays
        self._manifest = arrays.manifest if isinstance(arrays, Checkpoint) else Manifest()
        self.origin = arrays.path if isinstance(arrays, Checkpoint) else "the state dict"
        self.has_scalars = self._manifest.scalars is not None
        original = {name: Stored("stream", name) for name in self._manifest.streams or ()}
        original |= {name: Stored("scalar", name) for name in self._manifest.scalars or ()}
        original |= {name: Stored("tensor", name) for name in arrays}
        self.stored = self._renamed(original, rename or {})
        ties = (self._manifest.ties or {}).items()
        aliases = {alias: original[name] for alias, name in ties if name in original}
        self.names = self._renamed(aliases | original, rename or {})

    def _renamed(self, items: dict[str, Stored], rename: Mapping[str, str]) -> dict[str, Stored]:
        renamed: dict[str, Stored] = {}
        for name, item in items.items():
            for expression, replacement in rename.items():
                try:
                    name = re.sub(expression, replacement, name)
                except re.error as error:
                    raise ArgumentError(f"cannot rename by {expression!r}: {error}") from None
            if renamed.setdefault(name, item) != item:
                raise CheckpointError(
                    f"rename turns both {renamed[name].name!r} and {item.name!r} into {name!r}"
                )
        return renamed

    def find(self, names: Sequence[str]) -> list[Stored]:
        return list(dict.fromkeys(self.names[name] for name in names if name in self.names))

    def _given(self, item: Stored) -> Any:
        array = self._arrays[item.name]
        is_foreign = hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray | Tensor)
        return from_dlpack(array) if is_foreign else as_plain(array)  # NumPy lacks their bfloat16

    def dtype_of(self, item: Stored) -> DType:
        if isinstance(self._arrays, Checkpoint):
            return self._arrays.entries[item.name].dtype
        dtype: DType = self._given(item).dtype
        return dtype

    def read(self, item: Stored) -> Any:
        """A scalar's value, or a tensor that a field may keep."""
        if item.kind == "scalar":
            return (self._manifest.scalars or {})[item.name]
        if item.kind == "stream":
            return tensor(np.array((self._manifest.streams or {})[item.name], UINT64))
        if not isinstance(self._arrays, Checkpoint):
            return tensor(self._given(item))
        array = self._arrays[item.name]
        return Tensor(array if is_supported(array.dtype) else array.astype(FLOAT32))  # float8
