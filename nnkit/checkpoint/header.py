"""The header of a safetensors file: where each tensor lies, and a mapping of strings."""

import json
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from nnkit.errors import CheckpointError
from nnkit.graph.dtypes import DType, dtype_named
from nnkit.graph.primitives import Shape

CODES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}
DTYPE_NAMES = {code: name for name, code in CODES.items()}

METADATA = "__metadata__"
_LENGTH_BYTES = 8
_LONGEST = 100_000_000  # the format's limit: no reader opens a longer header


class Entry(NamedTuple):
    """One tensor. `start` and `end` count bytes from the end of the header."""

    code: str
    shape: Shape
    start: int
    end: int

    @property
    def dtype(self) -> DType:
        return dtype_named(DTYPE_NAMES[self.code])

    def checksum(self, payload: NDArray[Any]) -> str:
        """Covers the dtype and shape too: they decide what the bytes mean."""
        digest = xxhash.xxh3_64(f"{self.code}{list(self.shape)}".encode())
        digest.update(as_bytes(payload))
        return digest.hexdigest()


def as_bytes(array: NDArray[Any]) -> memoryview:
    """The memory of a contiguous array. bfloat16 has no buffer of its own."""
    return array.reshape(-1).view(np.uint8).data


def encode(entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> bytes:
    table: dict[str, object] = {METADATA: dict(sorted(metadata.items()))}
    for name, (code, shape, start, end) in entries.items():
        table[name] = {"dtype": code, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(table, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)  # aligns the payload
    if len(text) > _LONGEST:
        raise CheckpointError(f"names and metadata take {len(text)} bytes; the limit is {_LONGEST}")
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def decode(file: BinaryIO) -> tuple[dict[str, Entry], dict[str, str]]:
    """Reads a header that is known to be valid, and leaves `file` at the payload."""
    table = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
    metadata = table.pop(METADATA, None) or {}
    entries = {
        name: Entry(entry["dtype"], tuple(entry["shape"]), *entry["data_offsets"])
        for name, entry in table.items()
    }
    return entries, metadata
