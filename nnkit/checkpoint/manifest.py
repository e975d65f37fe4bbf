"""What nnkit keeps in a file's metadata, beside the tensors."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import xxhash

from nnkit.checkpoint.specs import TensorSpec
from nnkit.core.schemes import Scheme
from nnkit.errors import CheckpointError, FormatError
from nnkit.graph.primitives import RUN

ScalarValue: TypeAlias = bool | int | float | str

VERSIONS = "1", "2"  # the second has layouts
_VERSION_KEY, _MANIFEST_KEY, _CHECKSUM_KEY = KEYS = (
    "nnkit.version",
    "nnkit.manifest",
    "nnkit.checksum",
)


class Layout(NamedTuple):
    """Of a quantized matrix whose integers are packed, or whose scales do not broadcast."""

    bits: int
    group: int | None
    width: int
    transposed: bool = False  # the tensor is the transpose of the matrix that is stored

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.bits, self.group)

    def fits(self, integers: TensorSpec, scales: TensorSpec) -> bool:
        numbers = self.bits, RUN if self.group is None else self.group, self.width
        if not all(type(x) is int and x > 0 for x in numbers) or type(self.transposed) is not bool:
            return False
        if self.bits not in (4, 8) or numbers[1] % RUN or not (integers.shape and integers.size):
            return False
        own, (_, shape) = self.scheme.parts(integers.shape[0], self.width)
        are_floats = scales.is_floating and scales.bits > 8
        return (integers.dtype_name, integers.shape) == own and scales.shape == shape and are_floats


class Manifest(NamedTuple):
    """Each part is None in a file that does not record it."""

    checksums: Mapping[str, str] | None = None
    scalars: Mapping[str, ScalarValue] | None = None
    streams: Mapping[str, Sequence[int]] | None = None  # key and counter
    ties: Mapping[str, str] | None = None  # from each further name to the stored one
    full_precision: Sequence[str] | None = None
    scales: Mapping[str, str] | None = None  # from each quantized tensor to the tensor of its scale
    layouts: Mapping[str, Layout] | None = None

    def encode(self) -> dict[str, str]:
        parts = self._asdict()
        if not self.scales:  # so that a reader which knows no scales refuses only such files
            del parts["scales"]
        if layouts := parts.pop("layouts"):
            parts["layouts"] = {name: layout._asdict() for name, layout in layouts.items()}
        text = json.dumps(parts, sort_keys=True, separators=(",", ":"))
        version = VERSIONS[bool(layouts)]
        return {_VERSION_KEY: version, _MANIFEST_KEY: text, _CHECKSUM_KEY: _checksum(text)}


def _checksum(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode(errors="replace"))


def extract(metadata: dict[str, str], path: str) -> Manifest:
    """Takes nnkit's keys out of `metadata`."""
    version, text, checksum = (metadata.pop(key, None) for key in KEYS)
    if not all(isinstance(part, str | None) for part in (version, text, checksum)):
        raise CheckpointError(f"{path} has malformed nnkit metadata: its values must be strings")
    if version is text is checksum is None:
        return Manifest()
    if version not in (*VERSIONS, None):
        raise FormatError(
            f"{path} has format version {version!r:.20}, and this nnkit reads up to version "
            f"{VERSIONS[-1]}; upgrade nnkit"
        )
    if version is None or text is None or checksum != _checksum(text):
        raise CheckpointError(f"{path} is damaged: its metadata fails its checksum; restore a copy")
    try:
        parts = json.loads(text)
        if "layouts" in parts:
            parts["layouts"] = {name: Layout(**x) for name, x in parts["layouts"].items()}
        return _validated(Manifest(**parts))
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} has malformed nnkit metadata: {error!r:.200}") from error


def _validated(manifest: Manifest) -> Manifest:
    tables = (manifest.checksums, manifest.ties, manifest.scales)
    for names in (
        *(table.values() for table in tables if table is not None),
        manifest.full_precision,
    ):
        if set(map(type, names or ())) - {str}:
            raise TypeError("names and checksums must be strings")
    if not all(isinstance(value, ScalarValue) for value in (manifest.scalars or {}).values()):
        raise TypeError("a scalar must be a bool, a number or a string")
    for state in (manifest.streams or {}).values():
        if len(state) != 2 or not all(type(word) is int and 0 <= word < 2**64 for word in state):
            raise TypeError("a random stream must be two 64-bit integers")
    return manifest
