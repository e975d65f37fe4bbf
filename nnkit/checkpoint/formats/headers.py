"""Decodes and validates the header of a safetensors file.

The library validates it, unless it is spelled just as nnkit and the library write one. That
spelling leaves little to check, which takes a third of the time.
"""

import json
import re
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, chain
from operator import attrgetter
from typing import NamedTuple

import safetensors

from nnkit.checkpoint.entries import File
from nnkit.checkpoint.forms import DTYPES, Form, form_of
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
    forms: list[Form]
    starts: list[int]  # in the file


def decode(file: File) -> Header:
    length = int.from_bytes(file.read(0, min(file.size, LENGTH_BYTES)), "little")
    payload = LENGTH_BYTES + length
    if length <= LONGEST and payload <= file.size:
        with suppress(KeyError, RecursionError, TypeError, ValueError):
            return _usual(file.read(LENGTH_BYTES, length).decode(), payload, file.size)
    try:
        with safetensors.safe_open(file.path, "numpy"):
            pass
    finally:  # the library opens the path anew
        if not file.is_current():
            raise ReplacedError(f"{file.path} keeps being replaced; try again")
    table = json.loads(file.read(LENGTH_BYTES, length).decode())
    metadata = table.pop(METADATA, None) or {}
    forms = [form_of(_DTYPE_NAMES[row["dtype"]], tuple(row["shape"])) for row in table.values()]
    starts = [payload + row["data_offsets"][0] for row in table.values()]
    return Header(metadata, list(table), forms, starts)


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
    forms = list(map(_spelled_form, spellings))
    offsets = list(accumulate(map(attrgetter("nbytes"), forms), initial=0))
    numerals = list(map(str, offsets))
    if firsts != numerals[:-1] or lasts != numerals[1:] or payload + offsets.pop() != end:
        raise ValueError("the tensors do not follow one another")
    return Header(dict(pairs), names, forms, [payload + offset for offset in offsets])


@lru_cache(4096)
def _spelled_form(text: str) -> Form:
    code, _, shape = text.partition('","shape":')
    if (form := form_of(_DTYPE_NAMES[code], tuple(json.loads(shape)))).packed:
        raise ValueError("it may end inside a byte")
    return form
