"""Writes a checkpoint again: in another format or dtype, renamed, trimmed or sharded."""

from collections.abc import Mapping
from dataclasses import dataclass

from nnkit.checkpoint.blocks import Meter, Progress
from nnkit.checkpoint.files import PathLike
from nnkit.checkpoint.names import Patterns, picked, renaming
from nnkit.checkpoint.quantized import foreign_weights
from nnkit.checkpoint.reader import Checkpoint
from nnkit.checkpoint.scaled import as_floats
from nnkit.checkpoint.tools.output import Written, deliver, require_unquantized
from nnkit.checkpoint.tools.precision import floating_name, with_dtype
from nnkit.checkpoint.writer import Size
from nnkit.errors import ArgumentError, CheckpointError
from nnkit.graph.dtypes import DTypeLike


@dataclass
class Conversion(Written):
    """The tensors that were `cast`, the floating ones that were `kept` and why, what was `dropped`
    and `renamed`, all by their old names, and the further names of the `ties` that remain."""

    cast: list[str]
    kept: dict[str, str]
    dropped: list[str]
    renamed: dict[str, str]
    ties: dict[str, str]


def convert(
    source: PathLike,
    target: PathLike,
    dtype: DTypeLike | None = None,
    *,
    keep: Patterns = (),
    rename: Mapping[str, str] | None = None,
    drop: Patterns = (),
    max_shard_size: Size | None = None,
    expand_ties: bool = False,
    dequantize: bool = False,
    key: str | None = None,
    verify: bool = True,
    progress: Progress | None = None,
) -> Conversion:
    """Streams `source` into `target`, which may be the same, and is replaced atomically.

    Floating tensors are cast to `dtype`, except those that match `keep` or need full precision,
    and those that another library has quantized, for which `dequantize` raises `CheckpointError`.
    `keep` and `drop` match the source's names; `rename` maps regular expressions to replacements.
    Raises `PrecisionError`, and writes nothing, if a finite value would overflow.
    """
    dtype_name = None if dtype is None else floating_name(dtype)
    with Checkpoint(source, verify, key) as file:
        foreign = foreign_weights(file.contents)
        if dequantize or (dtype_name and not foreign):  # a cast spares those that are recognized
            require_unquantized(file, "dequantize" if dequantize else "cast")
        contents = as_floats(file.contents) if dequantize else file.contents
        names = contents.names()
        kept = contents.stored_names(picked(keep, names))
        contents, cast, reasons = with_dtype(contents, dtype_name, kept)
        remaining = contents.without(picked(drop, names))
        if contents.tensors and not remaining.tensors:
            raise ArgumentError(f"dropping {drop!r} leaves no tensor; narrow the patterns")
        staying = {*remaining.names()}
        if lost := {x for name in staying & foreign.keys() for x in foreign[name]} - staying:
            raise CheckpointError(f"{min(lost)!r} is the scale of a tensor that stays; keep it")
        dropped = [name for name in names if name not in staying]
        new_names = renaming(rename or {}, remaining.names())
        contents = remaining.renamed(rename or {})
        contents = contents.untied() if expand_ties else contents
        watched = contents.replacing(Meter(progress).watch(contents.tensors))
        written = deliver([file], target, watched, max_shard_size, dtype_name, dropped)
    return Conversion(
        **vars(written),
        cast=[name for name in cast if name in staying],
        kept={name: reason for name, reason in reasons.items() if name in staying},
        dropped=dropped,
        renamed={old: new for old, new in new_names.items() if old != new},
        ties=dict(contents.manifest.ties or {}),
    )
