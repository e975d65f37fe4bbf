"""safetensors: the length of a JSON header, the header, and the tensors' bytes.

The library does not move the bytes: it cannot stream or load float8, writes strided arrays wrongly,
and never syncs.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, chain, repeat
from json.encoder import encode_basestring as quoted
from operator import attrgetter
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash
from safetensors import safe_open

from nnkit.checkpoint import manifest
from nnkit.checkpoint.blocks import Blockwise, Held, as_bytes
from nnkit.checkpoint.contents import Contents
from nnkit.checkpoint.entries import Entry, File
from nnkit.checkpoint.formats.listing import Listing, parsing, require_listed
from nnkit.checkpoint.specs import DTYPES, TensorSpec, spec_of
from nnkit.errors import CheckpointError

METADATA = "__metadata__"
LENGTH_BYTES = 8
LONGEST = 100_000_000  # the format's limit: no reader opens a longer header
_DTYPE_NAMES = {code: name for name, (code, _) in DTYPES.items()}
_OPENING = f'{{"{METADATA}":'
_ROW = re.compile(
    r',"([^"\\\0-\x1f]*+)":\{"dtype":"(\w++","shape":\[[0-9,]*+\]),'
    r'"data_offsets":\[([0-9]++),([0-9]++)\]\}'
)


class ReplacedError(CheckpointError):
    """A save took a file's place while it was being opened."""


class Header(NamedTuple):
    metadata: dict[str, str]
    names: list[str]
    specs: list[TensorSpec]
    starts: list[int]  # in the file


def decode(file: File) -> Header:
    length = int.from_bytes(file.read(0, min(file.size, LENGTH_BYTES)), "little")
    payload = LENGTH_BYTES + length
    if length <= LONGEST and payload <= file.size:
        with suppress(KeyError, RecursionError, TypeError, ValueError):
            return _usual(file.read(LENGTH_BYTES, length).decode(), payload, file.size)
    try:
        with safe_open(file.path, "numpy"):
            pass
    finally:  # the library opens the path anew
        if not file.is_current():
            raise ReplacedError(f"{file.path} keeps being replaced; try again")
    table = json.loads(file.read(LENGTH_BYTES, length).decode())
    metadata = table.pop(METADATA, None) or {}
    specs = [spec_of(_DTYPE_NAMES[row["dtype"]], tuple(row["shape"])) for row in table.values()]
    starts = [payload + row["data_offsets"][0] for row in table.values()]
    return Header(metadata, list(table), specs, starts)


def _usual(text: str, payload: int, end: int) -> Header:
    """Raises unless the text is strings of metadata, and then rows that tile the payload."""
    if text.startswith('{"') and not text.startswith(_OPENING):
        text = f"{_OPENING}{{}},{text[1:]}"
    head, *parts = _ROW.split(text)
    names, spellings, firsts, lasts, gaps = (parts[at::5] for at in range(5))
    if not (head.startswith(_OPENING) and gaps) or any(gaps[:-1]) or gaps[-1].rstrip(" ") != "}":
        raise ValueError("there is more than rows")
    pairs = json.loads(head.removeprefix(_OPENING), object_pairs_hook=tuple)
    if type(pairs) is not tuple or len({METADATA, *names}) <= len(names):
        raise ValueError("the metadata is no object, or a name comes twice")
    "".join(chain.from_iterable(pairs)).encode()  # only strings, of valid Unicode
    specs = list(map(_spelled_spec, spellings))
    offsets = list(accumulate(map(attrgetter("nbytes"), specs), initial=0))
    numerals = list(map(str, offsets))
    if firsts != numerals[:-1] or lasts != numerals[1:] or payload + offsets.pop() != end:
        raise ValueError("the tensors do not follow one another")
    return Header(dict(pairs), names, specs, [payload + offset for offset in offsets])


@lru_cache(4096)
def _spelled_spec(text: str) -> TensorSpec:
    code, _, shape = text.partition('","shape":')
    if (spec := spec_of(_DTYPE_NAMES[code], tuple(json.loads(shape)))).packed:
        raise ValueError("it may end inside a byte")
    return spec


_BLANK_CHECKSUM = "0" * 16
_COPIED_BELOW = 1 << 16  # bytes; a copy of a smaller array costs less than viewing it in blocks


def read(file: File, verify: bool) -> Listing:
    with parsing(file, "a checkpoint"):
        metadata, names, specs, starts = decode(file)
        recorded = manifest.extract(metadata, file.path)
    checksums = map(((verify and recorded.checksums) or {}).get, names)
    rows = zip(names, specs, repeat(file), starts, checksums, repeat(None))
    # A named tuple's own constructor is three times slower.
    entries = dict(zip(names, map(tuple.__new__, repeat(Entry), rows), strict=True))
    if verify:
        require_listed(file, entries, recorded)
    return Listing("safetensors", entries, metadata, recorded)


def write(file: BinaryIO, contents: Contents) -> dict[str, str]:
    """Returns the tensors' checksums."""
    tensors = contents.tensors
    checksums = dict.fromkeys(sorted(tensors), _BLANK_CHECKSUM)
    widths = {name: -tensors[name].spec.itemsize for name in checksums}
    names = sorted(widths, key=widths.__getitem__)  # keeps each aligned
    rows, start = [], 0
    for name in names:
        spec = tensors[name].spec
        end = start + spec.nbytes
        rows.append(f",{quoted(name)}:{_row_start(spec)}{start},{end}]}}")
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
    spec = tensor.spec
    if type(tensor) is Held and spec.nbytes < _COPIED_BELOW:
        file.write(copy := np.asarray(tensor.array, spec.dtype).tobytes())
        return xxhash.xxh3_64_hexdigest(spec.label + copy)
    digest = xxhash.xxh3_64(spec.label)
    for block in tensor.blocks():
        digest.update(data := as_bytes(block))
        file.write(data)
    return digest.hexdigest()


@lru_cache(4096)
def _row_start(spec: TensorSpec) -> str:
    return f'{{"dtype":"{spec.code}","shape":[{",".join(map(str, spec.shape))}],"data_offsets":['


def _header(metadata: Mapping[str, str], table: str) -> bytes:
    strings = json.dumps(metadata, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    text = f'{{"{METADATA}":{strings}{table}}}'.encode()
    text += b" " * (-len(text) % 8)  # aligns the payload
    if len(text) > LONGEST:
        raise CheckpointError(f"names and metadata take {len(text)} bytes; the limit is {LONGEST}")
    return len(text).to_bytes(LENGTH_BYTES, "little") + text
