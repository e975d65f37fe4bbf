"""Writes named arrays as one safetensors file.

The safetensors library is not used for this: it writes strided arrays wrongly and never syncs.
"""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from nnkit.checkpoint import header
from nnkit.checkpoint.files import PathLike, replacing, reporting
from nnkit.checkpoint.header import CODES, Entry
from nnkit.checkpoint.manifest import KEYS, Manifest
from nnkit.errors import ArgumentError, DTypeError

_BLANK_CHECKSUM = "0" * 16


def write(
    path: PathLike,
    arrays: Mapping[str, Any],
    metadata: Mapping[str, str] | None = None,
    *,
    manifest: Manifest | None = None,
) -> None:
    """Writes atomically and durably. Equal contents give equal bytes.

    `arrays` may hold anything with a shape and a dtype that `np.asarray` takes; one at a time is
    converted. `metadata` maps strings to strings.
    """
    entries = _lay_out(arrays)
    metadata = {"format": "pt", **_checked(metadata or {})}
    checksums = dict.fromkeys(entries, _BLANK_CHECKSUM)
    manifest = (manifest or Manifest())._replace(checksums=checksums)
    with reporting("write", path), replacing(path) as file:
        # Checksums have a fixed width, so the header can be measured first and written last.
        file.seek(len(header.encode(entries, metadata | manifest.encode())))
        for name, entry in entries.items():
            payload = np.asarray(arrays[name], entry.dtype, order="C")
            checksums[name] = entry.checksum(payload)
            file.write(header.as_bytes(payload))
        file.seek(0)
        file.write(header.encode(entries, metadata | manifest.encode()))


def _lay_out(arrays: Mapping[str, Any]) -> dict[str, Entry]:
    kinds = {}
    for name, array in arrays.items():
        if not isinstance(name, str) or name == header.METADATA:
            raise ArgumentError(f"{name!r} cannot name a tensor in a file; use another string")
        dtype = getattr(array, "dtype", None)
        if not isinstance(dtype, np.dtype) or dtype.name not in CODES:
            got = type(array).__name__ if dtype is None else dtype
            raise DTypeError(f"expected {name!r} to be a real-valued NumPy array, got {got}")
        kinds[name] = dtype, tuple(array.shape)
    entries, start = {}, 0
    for name in sorted(kinds, key=lambda name: (-kinds[name][0].itemsize, name)):  # stays aligned
        dtype, shape = kinds[name]
        end = start + prod(shape) * dtype.itemsize
        entries[name], start = Entry(CODES[dtype.name], shape, start, end), end
    return entries


def _checked(metadata: Mapping[str, str]) -> Mapping[str, str]:
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise DTypeError(f"metadata maps strings to strings, got {key!r}: {value!r}; use str()")
        if key in KEYS:
            raise ArgumentError(f"the metadata key {key!r} is nnkit's own; use another")
    return metadata
