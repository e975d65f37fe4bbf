"""NumPy's `.npz`: a zip archive with one `.npy` file for each array."""

import io
from functools import lru_cache
from itertools import chain
from tokenize import TokenError
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from nnkit.checkpoint.blocks import as_bytes
from nnkit.checkpoint.contents import Contents
from nnkit.checkpoint.entries import Entry, View, row_major, view_of
from nnkit.checkpoint.formats import archives
from nnkit.checkpoint.formats.archives import Member
from nnkit.checkpoint.formats.listing import Listing
from nnkit.checkpoint.specs import DTYPES, TensorSpec, spec_of
from nnkit.errors import FormatError
from nnkit.graph.dtypes import DType

_LONGEST_HEADER = 10_000  # NumPy's own limit
_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}


def read(members: dict[str, Member]) -> Listing:
    metadata, manifest = archives.metadata_in(members.pop(archives.METADATA, None))
    entries = {}
    for filename, member in members.items():
        name, start = filename.removesuffix(".npy"), member.head(12)
        if name == filename or not start.startswith(npy.MAGIC_PREFIX):
            raise ValueError(f"{filename} is not an array")
        width = 2 if start[6] == 1 else 4
        length = 8 + width + int.from_bytes(start[8 : 8 + width], "little")
        try:
            spec, view = _decode(member.head(min(length, _LONGEST_HEADER)))
        except _UnsupportedError as error:
            raise FormatError(
                f"{name!r:.200} in {member.file.path} has the dtype {error.args[0]!r:.100}, which "
                "is not a tensor's; save the file without it"
            ) from None
        if length + spec.nbytes != member.size:
            raise ValueError(f"{filename} does not have the size of a {spec}")
        entries[name] = Entry(name, spec, member, length, None, view)
    return Listing("npz", entries, metadata, manifest)


class _UnsupportedError(Exception):
    pass


@lru_cache(256)
def _decode(header: bytes) -> tuple[TensorSpec, View | None]:
    stream = io.BytesIO(header)
    try:
        shape, is_transposed, dtype = _READERS[npy.read_magic(stream)](stream)
    except (MemoryError, SyntaxError, TokenError) as error:  # NumPy parses it as Python
        raise ValueError("an array's header is malformed") from error
    spec = spec_of(_name_of(dtype), tuple(map(int, shape)))
    strides = row_major(spec.shape[::-1])[::-1] if is_transposed else row_major(spec.shape)
    return spec, view_of(spec, strides, *([] if dtype.isnative else [np.ndarray.byteswap]))


def _name_of(dtype: DType) -> str:
    if dtype == np.dtype("V2"):  # all that `np.savez` keeps of bfloat16
        return "bfloat16"
    name = dtype.names[0] if dtype.names else dtype.name
    if name not in DTYPES or DTYPES[name][1] < 8 or (dtype.names and dtype != _stored_as(name)):
        raise _UnsupportedError(str(dtype))
    return name


def _stored_as(name: str) -> DType:
    """The format has no code for bfloat16 or float8, so a field's name says what the bytes are."""
    if name.startswith(("bfloat", "float8")):
        return np.dtype([(name, f"V{DTYPES[name][1] // 8}")])
    return np.dtype(name)


def write(file: BinaryIO, contents: Contents) -> None:
    with archives.writing(file) as archive:
        for name, tensor in sorted(contents.tensors.items()):
            header = _encode(tensor.spec)
            archive.add(f"{name}.npy", chain([header], map(as_bytes, tensor.blocks())))
        archive.add_metadata(archives.METADATA, contents)


@lru_cache(256)
def _encode(spec: TensorSpec) -> bytes:
    description = npy.dtype_to_descr(_stored_as(spec.dtype_name))
    fields = {"descr": description, "fortran_order": False, "shape": spec.shape}
    npy.write_array_header_1_0(stream := io.BytesIO(), fields)
    return stream.getvalue()
