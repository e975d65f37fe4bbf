"""Figures beside their goals."""

from typing import NamedTuple

from rich.console import Console
from rich.table import Table

LEVEL = 0.95  # within the noise of one run


class Row(NamedTuple):
    """`ratio` is the peer's cost over nnkit's; `least` is its goal, if it has one."""

    case: str
    ours: str = ""
    peer: str = ""
    theirs: str = ""
    ratio: float | None = None
    least: float | None = None

    @property
    def is_missed(self) -> bool:
        return self.least is not None and not self.ratio >= self.least  # NaN misses


def report(rows: list[Row], title: str | None = None) -> bool:
    """Prints them, and tells whether any goal was missed."""
    table = Table("Case", "nnkit", "Peer", "", "Ratio", "Goal", title=title)
    for row in rows:
        ratio = "" if row.ratio is None else f"{row.ratio:.2f}"
        verdict = f"{row.least} {'MISSED' if row.is_missed else 'met'}" if row.least else ""
        table.add_row(*row[:4], ratio, verdict)
    Console().print(table)
    return any(row.is_missed for row in rows)
