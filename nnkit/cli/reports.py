"""The lines that each command prints for its result."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from nnkit.cli.text import columns, counted, printable, size
from nnkit.cli.tree import draw

if TYPE_CHECKING:
    from nnkit.checkpoint.tools.average import Average
    from nnkit.checkpoint.tools.convert import Conversion
    from nnkit.checkpoint.tools.diff import Difference
    from nnkit.checkpoint.tools.inspect import Description
    from nnkit.checkpoint.tools.output import Written
    from nnkit.checkpoint.tools.quantize import Quantization
    from nnkit.checkpoint.tools.verify import Verification

_MOST_NAMED = 8  # in one line; --json has them all


def inspect(found: Description) -> list[str]:
    totals = counted(len(found.tensors), "tensor"), counted(found.size, "value"), size(found.bytes)
    shards = f" ({len(found.files) - 1})" if len(found.files) > 1 else ""
    lines = [printable(f"{found.files[0]}: {found.format}{shards}, {', '.join(totals)}")]
    lines += _listed("key", [found.key] if found.key else []) + _listed("left out", found.left_out)
    lines += ["", *draw(found)]
    if found.metadata:
        lines += [
            "",
            "metadata",
            *columns([["", *x] for x in sorted(found.metadata.items())], "<<<"),
        ]
    return lines


def convert(done: Conversion) -> list[str]:
    return [
        *_listed("cast", done.cast),
        *_kept(done.kept),
        *_listed("dropped", done.dropped),
        *_listed("renamed", (f"{old} to {new}" for old, new in done.renamed.items())),
        *_listed("tied, and stored once", (f"{x} to {y}" for x, y in done.ties.items())),
        *_written(done),
    ]


def quantize(done: Quantization) -> list[str]:
    rows = [
        [name, f"{x.max_error:.3g}", f"{x.relative_error:.3%}"] for name, x in done.errors.items()
    ]
    table = columns([["name", "max error", "relative error"], *rows], "<>>")
    return [*table, "", *_kept(done.kept), *_written(done)]


def diff(found: Difference) -> list[str]:
    rows = [[name, "only in A"] for name in found.only_in_first]
    rows += [[name, "only in B"] for name in found.only_in_second]
    rows += [[name, f"{x} in A, {y} in B"] for name, (x, y) in found.mismatched.items()]
    rows += [[name, f"{x!r} in A, {y!r} in B"] for name, (x, y) in found.scalars.items()]
    rows += [
        [name, f"{x.count:,} of {x.size:,} values differ, by up to {x.max_difference:.3g}"]
        for name, x in found.changed.items()
    ]
    retyped = _grouped({name: f"{x} in A, {y} in B" for name, (x, y) in found.retyped.items()})
    verdict = "the values are the same" if found.equal else counted(len(rows), "difference")
    if found.only_in_first and found.only_in_second:
        verdict += "; to compare tensors under other names, pass --rename or --key"
    return [*columns(rows, "<<"), *retyped, *_listed("not compared", found.left_out), verdict]


def verify(found: Verification) -> list[str]:
    totals = f"{counted(found.tensors, 'tensor')}, {size(found.bytes)}"
    if not found.unchecked:
        return [f"intact: {totals}, and every checksum matches"]
    return [f"well formed: {totals}; {len(found.unchecked):,} have no checksum to check values by"]


def average(done: Average) -> list[str]:
    differing = _listed("differing, and taken from the first", done.from_first)
    return [*_listed("averaged", done.averaged), *differing, *_written(done)]


def _written(done: Written) -> list[str]:
    sizes = f"{size(done.bytes_after)} of tensors, from {size(done.bytes_before)}"
    last = printable(f"wrote {done.path}: {sizes}")
    return [*_listed("copied", done.copied), *_listed("left out", done.left_out), last]


def _kept(reasons: Mapping[str, str]) -> list[str]:
    return _grouped({name: f"kept, {reason}" for name, reason in reasons.items()})


def _grouped(labels: Mapping[str, str]) -> list[str]:
    return [
        line
        for label in dict.fromkeys(labels.values())
        for line in _listed(label, (name for name in labels if labels[name] == label))
    ]


def _listed(label: str, items: Iterable[str]) -> list[str]:
    names = [name[:200] for name in items]
    rest = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return [printable(f"{label}: {', '.join(names[:_MOST_NAMED])}{rest}")] if names else []
