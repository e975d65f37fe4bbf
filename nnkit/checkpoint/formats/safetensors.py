"""safetensors: the length of a JSON header, the header, and the tensors' bytes.

The library validates each header. It does not move the bytes: it cannot stream or load float8,
writes strided arrays wrongly, and never syncs.
"""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from itertools import repeat
from json.encoder import encode_basestring as quoted
from typing import BinaryIO

import numpy as np
import safetensors
import xxhash

from nnkit.checkpoint import manifest
from nnkit.checkpoint.blocks import Blockwise, Held, as_bytes
from nnkit.checkpoint.contents import Contents
from nnkit.checkpoint.entries import Entry, File
from nnkit.checkpoint.formats.listing import Listing, parsing, require_listed
from nnkit.checkpoint.forms import DTYPES, Form, form_of
from nnkit.errors import CheckpointError

METADATA = "__metadata__"
_DTYPE_NAMES = {code: name for name, (code, _) in DTYPES.items()}
_LENGTH_BYTES = 8
_LONGEST = 100_000_000  # the format's limit: no reader opens a longer header
_USUAL_ROW = re.compile(
    r',"([^"\\]*+)":\{"dtype":"(\w++","shape":\[[0-9,]*+\]),"data_offsets":\[([0-9]++),[0-9]++\]\}'
)
_BLANK_CHECKSUM = "0" * 16
_COPIED_BELOW = 1 << 16  # bytes; a copy of a smaller array costs less than viewing it in blocks


class ReplacedError(CheckpointError):
    """A save took a file's place while it was being opened."""


def read(file: File, verify: bool) -> Listing:
    with parsing(file, "a checkpoint"):
        try:
            with safetensors.safe_open(file.path, "numpy"):
                pass
        finally:  # the library opens the path anew
            if not file.is_current():
                raise ReplacedError(f"{file.path} keeps being replaced; try again")
        payload = _LENGTH_BYTES + int.from_bytes(file.read(0, _LENGTH_BYTES), "little")
        metadata, names, forms, starts = _decode(file.read(_LENGTH_BYTES, payload - _LENGTH_BYTES))
        recorded = manifest.extract(metadata, file.path)
    checksums = map(((verify and recorded.checksums) or {}).get, names)
    rows = zip(names, forms, repeat(file), map(payload.__add__, starts), checksums, repeat(None))
    # A named tuple's own constructor is three times slower.
    entries = dict(zip(names, map(tuple.__new__, repeat(Entry), rows), strict=True))
    if verify:
        require_listed(file, entries, recorded)
    return Listing("safetensors", entries, metadata, recorded)


def _decode(header: bytes) -> tuple[dict[str, str], list[str], list[Form], list[int]]:
    """The metadata of a valid header, and each tensor's name, form and start.

    Rows at the end that are spelled in the usual way are split off, in a third of JSON's time.
    """
    head, *parts = _USUAL_ROW.split(text := header.decode())
    try:
        if not parts or any(parts[3:-1:4]) or parts[-1].rstrip() != "}":
            raise ValueError
        table = json.loads(head + "}")
    except ValueError:
        table, parts = json.loads(text), []
    metadata = table.pop(METADATA, None) or {}
    forms = [form_of(_DTYPE_NAMES[row["dtype"]], tuple(row["shape"])) for row in table.values()]
    starts = [row["data_offsets"][0] for row in table.values()]
    forms += map(_spelled_form, parts[1::4])
    return metadata, [*table, *parts[::4]], forms, [*starts, *map(int, parts[2::4])]


@lru_cache(4096)
def _spelled_form(text: str) -> Form:
    code, _, shape = text.partition('","shape":')
    return form_of(_DTYPE_NAMES[code], tuple(json.loads(shape)))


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
    if len(text) > _LONGEST:
        raise CheckpointError(f"names and metadata take {len(text)} bytes; the limit is {_LONGEST}")
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text
