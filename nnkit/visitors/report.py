"""What a load did or would do, and how a refusal is explained."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from nnkit.checkpoint.manifest import ScalarValue
from nnkit.checkpoint.names import abridged
from nnkit.errors import CheckpointError
from nnkit.visitors.offer import Offer

_MOST_LINES, _MOST_GUESSES, _MOST_CANDIDATES = 100, 5, 2000


@dataclass
class LoadReport:
    """Names of tensors that were `loaded`, and of those among them that were `cast`; of members
    that were `skipped`; of what the file held and the tree lacks (`unexpected`); and the old and
    new value of each of the `changed_scalars`.

    Only a dry run or an error has members that are `missing`, or `mismatched` for the given
    reasons, and then a `problem`: the message of the error.
    """

    loaded: list[str] = field(default_factory=list)
    cast: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    changed_scalars: dict[str, tuple[ScalarValue, ScalarValue]] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    mismatched: dict[str, str] = field(default_factory=dict)
    problem: str | None = None

    @property
    def ok(self) -> bool:
        return self.problem is None

    def require_ok(self) -> None:
        """Raises the `CheckpointError` that a dry run only reported."""
        if self.problem is not None:
            error = CheckpointError(self.problem)
            error.report = self
            raise error


def explain(report: LoadReport, refused: Sequence[str], offer: Offer, own: Collection[str]) -> str:
    """`refused` are the unexpected names that nothing allows, and `own` the tree's names."""
    missing, reasons = report.missing, list(report.mismatched.values())
    lines = [f"{offer.origin} does not fit, so nothing was loaded:"]
    lines += [f"  missing: {abridged(missing)}"] if missing else []
    lines += [f"  unexpected: {abridged(refused)}"] if refused else []
    lines += [f"  {reason}" for reason in reasons[:_MOST_LINES]]
    lines += [f"  and {len(reasons) - _MOST_LINES} more"] if len(reasons) > _MOST_LINES else []
    spare = [name for name in offer.names if name not in own]
    if rename := _guess_rename(missing, spare, offer.names, own):
        lines.append(f"The names differ by a prefix; pass rename={rename!r}")
    elif near := _near_names(missing, spare):
        lines.append(f"The file has {near}; if those are meant, pass rename=")
    elif missing and offer.file is not None and offer.file.key and offer.file.left_out:
        lines.append(
            f"Only the key {offer.file.key!r} was read; for one of "
            f'{abridged(offer.file.left_out)}, pass key=, or key="" for all'
        )
    elif missing or reasons:
        lines.append("To keep the model's own values for these, pass their patterns as skip=")
    else:
        lines.append("To ignore these, pass their patterns as allow_unexpected=")
    return "\n".join(lines)


def _guess_rename(
    missing: Sequence[str], spare: Sequence[str], offered: Collection[str], own: Collection[str]
) -> dict[str, str] | None:
    """The change of prefix that fits the most names, if it finds at least half of the missing."""
    guesses: dict[tuple[str, str], int] = {}
    for name in missing[:_MOST_GUESSES]:
        ending = name.rpartition(".")[2]
        for other in spare:
            if other.rpartition(".")[2] == ending:
                old, new = other.split("."), name.split(".")
                while old and new and old[-1] == new[-1]:
                    del old[-1], new[-1]
                prefixes = "".join(f"{x}." for x in old), "".join(f"{x}." for x in new)
                guesses[prefixes] = len(name) - len(prefixes[1])

    def fitting(prefixes: tuple[str, str]) -> int:
        old, new = prefixes
        renamed = {new + x.removeprefix(old) if x.startswith(old) else x for x in offered}
        return sum(name in own for name in renamed) if len(renamed) == len(offered) else 0

    best = max(sorted(guesses, key=guesses.__getitem__)[::-1][:20], key=fitting, default=None)
    if best is None or 2 * (fitting(best) - fitting(("", ""))) < len(missing):
        return None
    return {"^" + re.escape(best[0]): best[1].replace("\\", r"\\")}


def _near_names(missing: Sequence[str], spare: Sequence[str]) -> str:
    from difflib import get_close_matches

    candidates = [name for name in spare[:_MOST_CANDIDATES] if len(name) < 200]
    return ", ".join(
        f"{near!r} for {name!r}"
        for name in missing[:_MOST_GUESSES]
        for near in get_close_matches(name, candidates, 1, 0.7)
    )
