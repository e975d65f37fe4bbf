"""Reads a safetensors file, one tensor at a time."""

import builtins
import os
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, Self

import numpy as np
import safetensors
from numpy.typing import NDArray

from nnkit.checkpoint import header, manifest
from nnkit.checkpoint.files import PathLike, reporting
from nnkit.errors import CheckpointError


class Checkpoint(Mapping[str, NDArray[Any]]):
    """A lazy mapping from names to arrays. Each lookup reads, verifies and returns a new array.

    It keeps the file open, so saving over the path does not change what it reads.
    """

    def __init__(self, path: PathLike, verify: bool = True) -> None:
        self.path = os.fspath(path)
        with reporting("read", path):
            self._file = _open_validated(self.path)
            self.close = weakref.finalize(self, self._file.close)
            self.entries, metadata = header.decode(self._file)
        self._payload_start = self._file.tell()
        self._position = threading.Lock()
        self.manifest = manifest.decode(metadata, self.path)
        self.metadata = {key: text for key, text in metadata.items() if key not in manifest.KEYS}
        self._checksums = self.manifest.checksums if verify else None
        if self._checksums is not None and (odd := self._checksums.keys() ^ self.entries.keys()):
            raise self._damaged(f"the tensor {min(odd)!r} was added, removed or renamed")

    def __getitem__(self, name: str) -> NDArray[Any]:
        entry = self.entries[name]
        if entry.code not in header.DTYPE_NAMES:
            raise CheckpointError(f"{name!r} in {self.path} has the unsupported dtype {entry.code}")
        try:
            array = np.empty(entry.shape, entry.dtype)
        except ValueError as error:
            raise self._damaged(f"{name!r} has an impossible shape") from error
        with reporting("read", self.path), self._position:
            self._file.seek(self._payload_start + entry.start)
            count = self._file.readinto(header.as_bytes(array))  # type: ignore[attr-defined]
        if count != array.nbytes:
            raise self._damaged(f"it ends in the middle of {name!r}")
        if self._checksums is not None and entry.checksum(array) != self._checksums[name]:
            raise self._damaged(f"the tensor {name!r} fails its checksum")
        return array

    def _damaged(self, evidence: str) -> CheckpointError:
        return CheckpointError(
            f"{self.path} is damaged: {evidence}; restore a copy, or pass verify=False if "
            "another tool edited it on purpose"
        )

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def open(path: PathLike, verify: bool = True) -> Checkpoint:
    """Opens a safetensors file. Raises `CheckpointError` if it is cut short or malformed."""
    return Checkpoint(path, verify)


def _open_validated(path: str) -> BinaryIO:
    while True:
        identity = os.stat(path)
        if not os.path.isfile(path):
            raise OSError("it is not a regular file")
        try:
            with safetensors.safe_open(path, "numpy"):
                pass
        except safetensors.SafetensorError as error:
            raise CheckpointError(
                f"{path} is damaged, cut short or not a safetensors file ({error}); restore a copy"
            ) from error
        file = builtins.open(path, "rb")  # noqa: SIM115 (the Checkpoint closes it)
        if os.path.samestat(identity, os.fstat(file.fileno())):
            return file
        file.close()  # a save replaced the file that was validated
