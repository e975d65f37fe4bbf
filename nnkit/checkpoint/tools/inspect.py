"""Describes a checkpoint from its header and, on request, from its values."""

from typing import Any, NamedTuple

from nnkit.checkpoint.files import PathLike
from nnkit.checkpoint.reader import Checkpoint
from nnkit.checkpoint.tools.progress import Meter, Progress
from nnkit.checkpoint.tools.statistics import Statistics, measure
from nnkit.graph.primitives import Shape


class TensorInfo(NamedTuple):
    """`statistics` is None unless asked for, and for packed or complex values."""

    dtype: str
    shape: Shape
    size: int
    bytes: int
    statistics: Statistics | None


class Description(NamedTuple):
    """`tensors` has a tied tensor once, and `ties` its further names."""

    format: str
    files: list[str]
    size: int
    bytes: int
    tensors: dict[str, TensorInfo]
    ties: dict[str, str]
    scalars: dict[str, Any]
    streams: dict[str, Any]
    full_precision: list[str]
    scales: dict[str, str]
    metadata: dict[str, str]
    key: str
    left_out: list[str]


def inspect(
    path: PathLike,
    stats: bool = False,
    *,
    key: str | None = None,
    verify: bool = True,
    progress: Progress | None = None,
) -> Description:
    """Reads no tensor unless `stats` asks for ranges, counts of NaN and histograms."""
    with Checkpoint(path, verify, key) as file:
        contents, meter = file.contents, Meter(progress)
        forms = {name: tensor.form for name, tensor in contents.tensors.items()}
        real = [name for name, form in forms.items() if not form.packed and form.code != "C64"]
        chosen = {name: contents.tensors[name] for name in real} if stats else {}
        first, second = meter.watch(chosen), meter.watch(chosen)
        found = {name: measure(first[name], second[name]) for name in chosen}
    _, scalars, streams, ties, marked, scales = contents.manifest
    return Description(
        file.format,
        [part.path for part in file.files],
        sum(form.size for form in forms.values()),
        contents.nbytes,
        {
            name: TensorInfo(form.dtype_name, form.shape, form.size, form.nbytes, found.get(name))
            for name, form in forms.items()
        },
        dict(ties or {}),
        dict(scalars or {}),
        dict(streams or {}),
        list(marked or ()),
        dict(scales or {}),
        file.metadata,
        file.key,
        list(file.left_out),
    )
