"""Draws a checkpoint's names as a tree, with what is known of each beside it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING, TypeAlias

from nnkit.cli.text import columns, size

if TYPE_CHECKING:
    from nnkit.checkpoint.tools.inspect import Description
    from nnkit.checkpoint.tools.statistics import Statistics

_Item: TypeAlias = tuple[list[str], int, list[str]]  # the parts of a name, its bytes, its cells

_MOST_LEVELS = 16
_BARS = " ▁▂▃▄▅▆▇█"
_STATISTICS = ["min", "max", "mean", "std", "NaN", "inf", "histogram"]


def draw(found: Description) -> list[str]:
    measured = any(info.statistics for info in found.tensors.values())
    blank = [""] * len(_STATISTICS) * measured
    notes = dict.fromkeys(found.full_precision, "full precision")
    notes |= dict.fromkeys(found.scales, "quantized")
    cells = {
        name: [
            *(info.dtype, str(list(info.shape)), size(info.bytes)),
            *(_statistics(info.statistics) if info.statistics else blank),
            notes.get(name, ""),
        ]
        for name, info in found.tensors.items()
    }
    for name, value in found.scalars.items():
        cells[name] = [type(value).__name__, "", "", *blank, f"= {value!r}"]
    for name, (_, counter) in found.streams.items():
        cells[name] = ["stream", "", "", *blank, f"at draw {counter}"]
    for name, stored in found.ties.items():
        cells[name] = ["", "", "", *blank, f"tied to {stored}"]
    weights = {name: info.bytes for name, info in found.tensors.items()}
    items = [(name.split(".", _MOST_LEVELS), weights.get(name, 0), x) for name, x in cells.items()]
    items.sort(key=lambda item: [_natural(part) for part in item[0]])
    heading = ["name", "dtype", "shape", "bytes", *_STATISTICS * measured]
    return columns([heading, *_rows(items, None)], "<<<>" + ">>>>>><" * measured + "<")


def _natural(part: str) -> tuple[str, str]:
    """Puts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), part), part


def _rows(items: list[_Item], indent: str | None) -> Iterator[list[str]]:
    """A chain of parts that does not branch shares one row. Top rows have no `indent`."""
    groups = [list(group) for _, group in groupby(items, lambda x: (x[0][0], len(x[0]) > 1))]
    for group in groups:
        is_last = group is groups[-1]
        twig = "" if indent is None else indent + ("└─ " if is_last else "├─ ")
        first, last = group[0][0], group[-1][0]
        if len(group) == 1:
            yield [twig + ".".join(first), *group[0][2]]
            continue
        depth = 1
        while depth + 1 < min(len(first), len(last)) and first[depth] == last[depth]:
            depth += 1
        total = sum(weight for _, weight, _ in group)
        yield [twig + ".".join(first[:depth]), "", "", size(total) if total else ""]
        inner = "" if indent is None else indent + ("   " if is_last else "│  ")
        yield from _rows([(parts[depth:], weight, x) for parts, weight, x in group], inner)


def _statistics(found: Statistics) -> list[str]:
    tallest = max(found.histogram) or 1
    bars = "".join(_BARS[-(-count * 8 // tallest)] for count in found.histogram)
    return [*(f"{value:.4g}" for value in found[:4]), str(found.nan), str(found.infinite), bars]
