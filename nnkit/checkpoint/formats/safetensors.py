"""safetensors: the length of a JSON header, the header, and the tensors' bytes.

The library does not move the bytes: it cannot stream or load float8, writes strided arrays wrongly,
and never syncs.
"""

import json
from collections.abc import Mapping
from functools import lru_cache
from itertools import repeat
from json.encoder import encode_basestring as quoted
from typing import BinaryIO

import numpy as np
import xxhash

from nnkit.checkpoint import manifest
from nnkit.checkpoint.blocks import Blockwise, Held, as_bytes
from nnkit.checkpoint.contents import Contents
from nnkit.checkpoint.entries import Entry, File
from nnkit.checkpoint.formats.headers import LENGTH_BYTES, LONGEST, METADATA, decode
from nnkit.checkpoint.formats.listing import Listing, parsing, require_listed
from nnkit.checkpoint.forms import Form
from nnkit.errors import CheckpointError

_BLANK_CHECKSUM = "0" * 16
_COPIED_BELOW = 1 << 16  # bytes; a copy of a smaller array costs less than viewing it in blocks


def read(file: File, verify: bool) -> Listing:
    with parsing(file, "a checkpoint"):
        metadata, names, forms, starts = decode(file)
        recorded = manifest.extract(metadata, file.path)
    checksums = map(((verify and recorded.checksums) or {}).get, names)
    rows = zip(names, forms, repeat(file), starts, checksums, repeat(None))
    # A named tuple's own constructor is three times slower.
    entries = dict(zip(names, map(tuple.__new__, repeat(Entry), rows), strict=True))
    if verify:
        require_listed(file, entries, recorded)
    return Listing("safetensors", entries, metadata, recorded)


def write(file: BinaryIO, contents: Contents) -> dict[str, str]:
    """Returns the tensors' checksums."""
    tensors = contents.tensors
    checksums = dict.fromkeys(sorted(tensors), _BLANK_CHECKSUM)
    widths = {name: -tensors[name].form.itemsize for name in checksums}
    names = sorted(widths, key=widths.__getitem__)  # keeps each aligned
    rows, start = [], 0
    for name in names:
        form = tensors[name].form
        end = start + form.nbytes
        rows.append(f",{quoted(name)}:{_row_start(form)}{start},{end}]}}")
        start = end
    table, recorded = "".join(rows), contents.manifest._replace(checksums=checksums)

    # Checksums have a fixed width, so the header can be measured first and written last.
    file.seek(len(_header({**contents.metadata, **recorded.encode()}, table)))
    for name in names:
        checksums[name] = _write_tensor(file, tensors[name])
    file.seek(0)
    file.write(_header({**contents.metadata, **recorded.encode()}, table))
    return checksums


def _write_tensor(file: BinaryIO, tensor: Blockwise) -> str:
    form = tensor.form
    if type(tensor) is Held and form.nbytes < _COPIED_BELOW:
        file.write(copy := np.asarray(tensor.array, form.dtype).tobytes())
        return xxhash.xxh3_64_hexdigest(form.label + copy)
    digest = xxhash.xxh3_64(form.label)
    for block in tensor.blocks():
        digest.update(data := as_bytes(block))
        file.write(data)
    return digest.hexdigest()


@lru_cache(4096)
def _row_start(form: Form) -> str:
    return f'{{"dtype":"{form.code}","shape":[{",".join(map(str, form.shape))}],"data_offsets":['


def _header(metadata: Mapping[str, str], table: str) -> bytes:
    strings = json.dumps(metadata, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    text = f'{{"{METADATA}":{strings}{table}}}'.encode()
    text += b" " * (-len(text) % 8)  # aligns the payload
    if len(text) > LONGEST:
        raise CheckpointError(f"names and metadata take {len(text)} bytes; the limit is {LONGEST}")
    return len(text).to_bytes(LENGTH_BYTES, "little") + text
