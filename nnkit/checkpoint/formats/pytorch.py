"""PyTorch's state dicts: a pickle of views, and the storages that they lie in.

They come as a zip archive or, before PyTorch 1.6, as five pickles followed by the storages.
What is written here is flat, and `torch.load` reads it with `weights_only=True` and with `mmap`.
"""

import io
import mmap
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import filterfalse
from typing import Any, BinaryIO

import numpy as np

from nnkit.checkpoint.blocks import as_bytes
from nnkit.checkpoint.contents import Contents
from nnkit.checkpoint.entries import LONGEST_SPAN, Entry, File, Storage, reach, row_major, view_of
from nnkit.checkpoint.formats import archives, pickles
from nnkit.checkpoint.formats.archives import LONGEST_RECORD, Member
from nnkit.checkpoint.formats.listing import Listing, require_modest, unread
from nnkit.checkpoint.manifest import Manifest
from nnkit.checkpoint.names import unknown_key
from nnkit.checkpoint.specs import DTYPES, MOST_AXES, TensorSpec, spec_of
from nnkit.errors import CheckpointError, FormatError
from nnkit.graph.primitives import Shape

STORAGE_CLASSES = {
    "bool": "BoolStorage",
    "uint8": "ByteStorage",
    "int8": "CharStorage",
    "int16": "ShortStorage",
    "int32": "IntStorage",
    "int64": "LongStorage",
    "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage",
    "float32": "FloatStorage",
    "float64": "DoubleStorage",
    "complex64": "ComplexFloatStorage",
}
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LAZY_BITS = {"neg": np.negative, "conj": np.conjugate}


@dataclass(frozen=True)
class _DType:
    name: str

    @property
    def itemsize(self) -> int:
        return DTYPES[self.name][1] // 8


@dataclass(frozen=True)
class _Tensor:
    """A view of a storage. `start` counts bytes, and `strides` elements."""

    key: str
    dtype: _DType
    start: int = 0
    shape: Shape = ()
    strides: Shape = ()
    lazy_bits: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Storage:
    origin: _Tensor


def _counts(values: Any) -> Shape:
    if len(values) > MOST_AXES or not all(type(x) is int and 0 <= x < 2**63 for x in values):
        raise ValueError("a tensor has an impossible shape, stride or offset")
    return tuple(values)


def _rebuild_v3(storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> _Tensor:
    dtype, bits = rest[2], rest[3] if rest[3:] else None  # after `requires_grad` and the hooks
    if type(storage) is not _Storage or type(dtype) is not _DType:
        raise TypeError("a tensor has no storage or no dtype")
    start = storage.origin.start + _counts([offset])[0] * dtype.itemsize
    lazy_bits = tuple(bit for bit in _LAZY_BITS if bits and bits.get(bit))
    return _Tensor(storage.origin.key, dtype, start, _counts(shape), _counts(strides), lazy_bits)


def _rebuild(storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> _Tensor:
    return _rebuild_v3(storage, offset, shape, strides, None, None, storage.origin.dtype, *rest[2:])


def _ordered_dict(pairs: Any = None) -> dict[Any, Any]:
    """Python 2 passed the items. They are used up, so that a shared list is not copied anew."""
    mapping: dict[Any, Any] = {}
    if pairs:
        pickles.set_items(mapping, [item for key, value in pairs for item in (key, value)])
        list.clear(pairs)
    return mapping


ALLOWED: Mapping[str, object] = {
    "collections.OrderedDict": _ordered_dict,
    "torch.Size": _counts,
    "torch._utils._rebuild_tensor": _rebuild,
    "torch._utils._rebuild_tensor_v2": _rebuild,
    "torch._utils._rebuild_tensor_v3": _rebuild_v3,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch.storage.UntypedStorage": _DType("uint8"),
    **{f"torch.{storage}": _DType(name) for name, storage in STORAGE_CLASSES.items()},
    **{f"torch.{name}": _DType(name) for name, (_, bits) in DTYPES.items() if bits >= 8},
}


class _Unpickler:
    def __init__(self, file: File, stream: Any) -> None:
        self._path, self._stream = file.path, stream
        self.sizes: dict[str, tuple[int, int]] = {}  # each storage's elements, and their bytes

    def load(self) -> Any:
        try:
            return pickles.load(self._stream, ALLOWED, self._storage)
        except pickles.ForbiddenError as error:
            raise FormatError(
                f"{self._path} needs {error.args[0]!r:.200}, which is not part of a plain state "
                "dict and was not run; if you trust the file, load it in PyTorch and save its "
                "state_dict() alone"
            ) from None

    def _storage(self, identity: Any) -> _Storage:
        tag, dtype, key, _, count, *window = identity[:6]
        if tag != "storage" or type(dtype) is not _DType or not pickles.is_name(key):
            raise TypeError("a storage is malformed")
        count, offset = _counts([count, window[0][1] if window and window[0] else 0])
        self.sizes.setdefault(key, (count, count * dtype.itemsize))
        return _Storage(_Tensor(key, dtype, offset * dtype.itemsize))


def read_zip(file: File, members: dict[str, Member], root: str, key: str | None) -> Listing:
    tree = _Unpickler(file, io.BytesIO(members[f"{root}data.pkl"].read())).load()
    order = members[f"{root}byteorder"].read() if f"{root}byteorder" in members else b"little"
    steps = {b"little": [], b"big": [np.ndarray.byteswap]}[order]
    places = {
        name.removeprefix(f"{root}data/"): (member, 0, member.size)
        for name, member in members.items()
    }
    listing = _listed(file, tree, places, key, steps)
    metadata, manifest = archives.metadata_in(members.get(root + archives.METADATA))
    if ties := {**(listing.manifest.ties or {}), **(manifest.ties or {})}:
        manifest = manifest._replace(ties=ties)
    return listing._replace(metadata=listing.metadata | metadata, manifest=manifest)


def read_legacy(file: File, key: str | None) -> Listing:
    length = min(file.size, LONGEST_RECORD)
    with mmap.mmap(file.descriptor, length, access=mmap.ACCESS_READ) as stream:
        unpickler = _Unpickler(file, stream)
        if unpickler.load() != _LEGACY_MAGIC:
            raise unread(file, "a pickle that torch.save did not write")
        _, _, tree, keys = (unpickler.load() for _ in range(4))
        offset, places = stream.tell(), {}
    for name in keys:
        count, size = unpickler.sizes[str.__str__(name)]
        if int.from_bytes(file.read(offset, 8), "little") != count or offset + 8 + size > file.size:
            raise ValueError(f"the storage {name} does not have its stated size")
        places[name], offset = (file, offset + 8, size), offset + 8 + size
    return _listed(file, tree, places, key, [])


def _listed(
    file: File,
    tree: object,
    places: Mapping[str, tuple[Storage, int, int]],
    key: str | None,
    steps: list[Callable[..., Any]],
) -> Listing:
    tensors, listing = _choose(tree, key)
    entries, ties, work = {}, {}, 0
    first_names: dict[_Tensor, str] = {}
    for name, tensor in tensors.items():
        spec = spec_of(tensor.dtype.name, tensor.shape)
        storage, start, size = places[tensor.key]
        span = (reach(tensor.shape, tensor.strides) + 1) * spec.itemsize if spec.size else 0
        if span and tensor.start + span > size:
            raise ValueError(f"the tensor {name} reaches outside its storage")
        if span > LONGEST_SPAN and _interleaves(tensor):
            raise ValueError(f"the tensor {name} is a large view whose axes overlap")
        if tensor.lazy_bits and spec.dtype_name == "bool":
            raise ValueError(f"the tensor {name} is a negated bool")
        view = view_of(spec, tensor.strides, *steps, *map(_LAZY_BITS.__getitem__, tensor.lazy_bits))
        entries[name] = Entry(name, spec, storage, start + min(tensor.start, size), None, view)
        if spec.size and (first := first_names.setdefault(tensor, name)) != name:
            ties[name] = first
        work += max(spec.nbytes, span, 0 if storage.is_mappable else size)
    require_modest(file, work)
    return listing._replace(entries=entries, manifest=Manifest(ties=ties or None))


def _interleaves(tensor: _Tensor) -> bool:
    """Whether gathering the view would read the same bytes over and over."""
    covered = 0
    for stride, size in sorted(zip(tensor.strides, tensor.shape, strict=True)):
        if size > 1 and 0 < stride <= covered:
            return True
        covered += (size - 1) * stride
    return False


MOST_DEPTH, MOST_VALUES, MOST_NAME_BYTES = 32, 250_000, 1 << 25
_USUAL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net")


def _choose(root: object, key: str | None) -> tuple[dict[str, _Tensor], Listing]:
    """The tensors under `key` by dotted name, and a listing of the rest. None picks the usual key.

    A flat file is taken whole, since the reader chooses a part of any flat format itself.
    """
    is_flat = type(root) is dict and all(type(value) is _Tensor for value in root.values())
    leaves, key = dict(_leaves(root)), "" if is_flat else key
    paths = [path for path, value in leaves.items() if type(value) is _Tensor]
    prefix = _usual(paths) if key is None else f"{key}." if key else ""
    tensors, values, depth = {}, {}, prefix.count(".")
    left_out: dict[str, None] = {}
    for path, value in leaves.items():
        inside = ".".join(path).startswith(prefix)
        if inside and type(value) is _Tensor:
            tensors[".".join(path).removeprefix(prefix) if path else "tensor"] = value
        elif len(path) == 1 and type(value) in (bool, int, float, str):  # such as the epoch
            values[path[0]] = str(value)
        else:
            left_out[".".join(path[: depth + 1] if inside else path[:1])] = None
    if key and not tensors:
        raise unknown_key(key, map(".".join, paths))
    return tensors, Listing("pytorch", {}, values, Manifest(), prefix[:-1], [*left_out], is_flat)


def _usual(paths: list[tuple[str, ...]]) -> str:
    """The prefix of the model's weights: a usual key, or the only one that has tensors."""
    keys = {path[0] for path in paths if len(path) > 1}
    usual = keys.intersection(_USUAL_KEYS)
    if len(usual) != 1 and (len(keys) != 1 or any(len(path) == 1 for path in paths)):
        return ""
    (key,) = usual or keys
    return f"{key}.{_usual([path[1:] for path in paths if path[0] == key and len(path) > 1])}"


def _leaves(root: object) -> Iterator[tuple[tuple[str, ...], object]]:
    """A pickle can share and nest containers, so every measure of the walk has a limit."""
    pending: list[tuple[tuple[str, ...], int, object]] = [((), 0, root)]
    values, name_bytes, names = 0, 0, set()
    while pending:
        path, length, value = pending.pop()
        name_bytes += length + (len(value) if isinstance(value, str) else 0)
        if name_bytes > MOST_NAME_BYTES:
            raise ValueError(
                f"its names and strings are over the limit of {MOST_NAME_BYTES:,} bytes"
            )
        if not isinstance(value, dict | list | tuple):
            if (name := ".".join(path)) in names:
                raise ValueError(f"two values have the name {name}")
            names.add(name)
            yield path, value
            continue
        if len(path) == MOST_DEPTH:
            raise ValueError(f"it nests deeper than the limit of {MOST_DEPTH}")
        if (values := values + len(value)) > MOST_VALUES:
            raise ValueError(f"it has more than the limit of {MOST_VALUES:,} values")
        pairs = value.items() if type(value) is dict else enumerate(value)
        for key, child in reversed(list(pairs)):
            pending.append(((*path, str(key)), length + len(str(key)) + 1, child))


_ROOT = "archive/"
_STEPS_PER_TENSOR = 24  # and two for each axis


def write(file: BinaryIO, contents: Contents) -> None:
    """Every name of a tie is listed, and they share one storage."""
    tensors = dict(sorted(contents.tensors.items()))
    keys = {name: str(number) for number, name in enumerate(tensors)}
    ties = sorted((contents.manifest.ties or {}).items())
    views = {name: (keys[name], tensor.spec) for name, tensor in tensors.items()}
    views |= {further: views[stored] for further, stored in ties if stored in tensors}
    with archives.writing(file) as archive:
        archive.add(f"{_ROOT}data.pkl", [archives.require_short(_pickled(views))])
        archive.add(f"{_ROOT}byteorder", [b"little"])
        for name, tensor in tensors.items():
            archive.add(f"{_ROOT}data/{keys[name]}", map(as_bytes, tensor.blocks()))
        archive.add(f"{_ROOT}version", [b"3\n"])
        archive.add_metadata(_ROOT + archives.METADATA, contents)


def _pickled(views: Mapping[str, tuple[str, TensorSpec]]) -> bytes:
    """`pickle.dumps` would have to import the functions that the file names."""
    steps = sum(_STEPS_PER_TENSOR + 2 * len(spec.shape) for _, spec in views.values())
    if steps >= pickles.MOST_STEPS - 9:
        raise CheckpointError(f"{len(views):,} tensors are too many for a pickle; use safetensors")
    for name in filterfalse(pickles.is_name, views):
        raise CheckpointError(f"{name!r:.200} is too long a name for a pickle; rename it")
    items = b"".join(_literal(name) + _tensor(*view) for name, view in views.items())
    body = pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
    return pickle.PROTO + b"\2" + body + pickle.STOP


def _tensor(key: str, spec: TensorSpec) -> bytes:
    if spec.dtype_name in STORAGE_CLASSES:
        version, count, dtype = 2, spec.size, b""
        kind = _named("torch", STORAGE_CLASSES[spec.dtype_name])
    else:
        version, count, dtype = 3, spec.nbytes, _named("torch", spec.dtype_name)
        kind = _named("torch.storage", "UntypedStorage")
    storage = (
        _tuple(_literal("storage"), kind, _literal(key), _literal("cpu"), _literal(count))
        + pickle.BINPERSID
    )
    layout = [_tuple(*map(_literal, sizes)) for sizes in (spec.shape, row_major(spec.shape))]
    hooks = _named("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments = _tuple(storage, _literal(0), *layout, pickle.NEWFALSE, hooks, dtype)
    return _named("torch._utils", f"_rebuild_tensor_v{version}") + arguments + pickle.REDUCE


def _literal(value: int | str) -> bytes:
    if isinstance(value, int):
        return pickle.dumps(value, 2)[2:-1]
    return pickle.BINUNICODE + len(text := value.encode()).to_bytes(4, "little") + text


def _named(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE
