"""Writes a flat state dict that `torch.load` reads, with `weights_only=True` and with `mmap`."""

import pickle
from collections.abc import Mapping
from itertools import filterfalse
from typing import BinaryIO

from nnkit.checkpoint.blocks import as_bytes
from nnkit.checkpoint.contents import Contents
from nnkit.checkpoint.entries import row_major
from nnkit.checkpoint.formats import archives
from nnkit.checkpoint.formats.pickles import MOST_STEPS, is_name
from nnkit.checkpoint.formats.pytorch import STORAGE_CLASSES
from nnkit.checkpoint.forms import Form
from nnkit.errors import CheckpointError

_ROOT = "archive/"
_STEPS_PER_TENSOR = 24  # and two for each axis


def write(file: BinaryIO, contents: Contents) -> None:
    """Every name of a tie is listed, and they share one storage."""
    tensors = dict(sorted(contents.tensors.items()))
    keys = {name: str(number) for number, name in enumerate(tensors)}
    ties = sorted((contents.manifest.ties or {}).items())
    views = {name: (keys[name], tensor.form) for name, tensor in tensors.items()}
    views |= {further: views[stored] for further, stored in ties if stored in tensors}
    with archives.writing(file) as archive:
        archive.add(f"{_ROOT}data.pkl", [archives.require_short(_pickled(views))])
        archive.add(f"{_ROOT}byteorder", [b"little"])
        for name, tensor in tensors.items():
            archive.add(f"{_ROOT}data/{keys[name]}", map(as_bytes, tensor.blocks()))
        archive.add(f"{_ROOT}version", [b"3\n"])
        archive.add_metadata(_ROOT + archives.METADATA, contents)


def _pickled(views: Mapping[str, tuple[str, Form]]) -> bytes:
    """`pickle.dumps` would have to import the functions that the file names."""
    if sum(_STEPS_PER_TENSOR + 2 * len(form.shape) for _, form in views.values()) >= MOST_STEPS - 9:
        raise CheckpointError(f"{len(views):,} tensors are too many for a pickle; use safetensors")
    for name in filterfalse(is_name, views):
        raise CheckpointError(f"{name!r:.200} is too long a name for a pickle; rename it")
    items = b"".join(_plain(name) + _tensor(*view) for name, view in views.items())
    body = pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
    return pickle.PROTO + b"\2" + body + pickle.STOP


def _tensor(key: str, form: Form) -> bytes:
    if form.dtype_name in STORAGE_CLASSES:
        version, count, dtype = 2, form.size, b""
        kind = _named("torch", STORAGE_CLASSES[form.dtype_name])
    else:
        version, count, dtype = 3, form.nbytes, _named("torch", form.dtype_name)
        kind = _named("torch.storage", "UntypedStorage")
    storage = (
        _tuple(_plain("storage"), kind, _plain(key), _plain("cpu"), _plain(count))
        + pickle.BINPERSID
    )
    layout = [_tuple(*map(_plain, sizes)) for sizes in (form.shape, row_major(form.shape))]
    hooks = _named("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments = _tuple(storage, _plain(0), *layout, pickle.NEWFALSE, hooks, dtype)
    return _named("torch._utils", f"_rebuild_tensor_v{version}") + arguments + pickle.REDUCE


def _plain(value: int | str) -> bytes:
    if isinstance(value, int):
        return pickle.dumps(value, 2)[2:-1]
    return pickle.BINUNICODE + len(text := value.encode()).to_bytes(4, "little") + text


def _named(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE
