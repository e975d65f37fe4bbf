"""Text for a terminal, in which nothing from a file can act as a control code."""

from collections.abc import Sequence

from rich.filesize import decimal as size

__all__ = ["columns", "counted", "printable", "size"]

_LONGEST_CELL, _WIDEST_COLUMN = 300, 80


def printable(text: str) -> str:
    return (
        text
        if text.isprintable()
        else "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def columns(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    """Lines of cells, aligned by "<" or ">". A rich table would outlast the whole command."""
    cells = [[_cell(text) for text in row] + [""] * (len(alignments) - len(row)) for row in rows]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*cells, strict=True)]
    layout = "  ".join(
        f"{{:{side}{width or ''}}}" for side, width in zip(alignments, widths, strict=False)
    )
    return [layout.format(*row).rstrip() for row in cells]


def _cell(text: str) -> str:
    return printable(text if len(text) <= _LONGEST_CELL else text[:_LONGEST_CELL] + "...")
