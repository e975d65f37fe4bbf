"""Tells a file's format from its first bytes, whatever its name."""

from nnkit.checkpoint.entries import File
from nnkit.checkpoint.formats import safetensors
from nnkit.checkpoint.formats.listing import Listing, parsing
from nnkit.errors import CheckpointError

_PICKLES = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))


def read(file: File, verify: bool, key: str | None = None) -> Listing:
    start = file.read(0, min(file.size, 32))
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{file.path} is only a Git LFS pointer; run `git lfs pull`")
    if start[8:9] == b"{" or not start.startswith((b"PK", *_PICKLES)):
        return safetensors.read(file, verify)

    from nnkit.checkpoint.formats import archives, npz, pytorch  # zipfile is slow to import

    with parsing(file, "an .npz or PyTorch file"):
        if start.startswith(_PICKLES):
            return pytorch.read_legacy(file, key)
        members = archives.members_of(file, verify)
        for name in members:
            if name.count("/") <= 1 and f"/{name}".endswith("/data.pkl"):
                return pytorch.read_zip(file, members, name.removesuffix("data.pkl"), key)
        return npz.read(members)
