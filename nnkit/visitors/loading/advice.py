"""Explains why a checkpoint does not fit a tree, and guesses what would make it fit."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from nnkit.checkpoint.names import abridged
from nnkit.graph.primitives import Shape
from nnkit.visitors.loading.match import LoadReport
from nnkit.visitors.loading.source import LoadSource
from nnkit.visitors.members import Member

Shapes: TypeAlias = Mapping[str, Shape | None]  # by name; None for what is no tensor

_MOST_LINES, _MOST_GUESSES, _MOST_CANDIDATES, _MOST_TRIALS = 100, 5, 2000, 20


def explain(
    report: LoadReport, refused: Sequence[str], source: LoadSource, members: Sequence[Member]
) -> str:
    """`refused` are the unexpected names that nothing allows, and `members` those of the tree."""
    reasons = list(report.mismatched.values())
    lines = [f"{source.origin} does not fit, so nothing was loaded:"]
    lines += [f"  missing: {abridged(report.missing)}"] if report.missing else []
    lines += [f"  unexpected: {abridged(refused)}"] if refused else []
    lines += [f"  {reason}" for reason in reasons[:_MOST_LINES]]
    lines += [f"  and {len(reasons) - _MOST_LINES} more"] if len(reasons) > _MOST_LINES else []
    return "\n".join([*lines, _advice(report, refused, source, members)])


def _advice(
    report: LoadReport, refused: Sequence[str], source: LoadSource, members: Sequence[Member]
) -> str:
    own = {name: getattr(item, "shape", None) for item, names in members for name in names}
    available, missing = source.shapes(), report.missing
    if (
        source.file is not None
        and not source.is_renamed
        and (keys := _parts_with(missing, available))
    ):
        outer = f"{source.file.key}." if source.file.key else ""
        choices = " or ".join(f"{outer + key!r:.200}" for key in keys)
        return f"The file holds more than this; to read one part, pass key={choices}"
    spare = [name for name in available if name not in own]
    if {*map(_unnumbered, missing)} & {*map(_unnumbered, spare)}:
        return (
            "The layers are numbered differently, so a name that fits may be another layer's too; "
            "pass rename= with a rule for each that moved"
        )
    # An optimizer may start afresh, so its state is not missing when its names are out of date.
    wanted = missing or [x.name for x in members if getattr(x.item, "lazy", False)]
    if rules := _guess_renames([name for name in wanted if name not in available], available, own):
        if source.is_renamed:
            return f"Some names still differ; add {rules!r} to the end of rename="
        return f"The names differ by a prefix; pass rename={rules!r}"
    if near := _near_names(missing, spare):
        return f"The file has {near}; if those are meant, pass rename="
    if missing and source.file is not None and source.file.key and source.file.left_out:
        return (
            f"Only the key {source.file.key!r} was read; for one of "
            f'{abridged(source.file.left_out)}, pass key=, or key="" for all'
        )
    if missing or report.mismatched:
        advice = "To keep the model's own values for these, pass their patterns as skip="
    else:
        advice = "To ignore these, pass their patterns as allow_unexpected="
    return f"If fields were renamed, pass rename=. {advice}" if wanted and refused else advice


def _unnumbered(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def _parts_with(missing: Sequence[str], available: Shapes) -> list[str]:
    """The parts of a larger file, such as a whole run, that have all of the missing names."""
    ending = f".{missing[0]}" if missing else None
    keys = [name.removesuffix(ending) for name in available if ending and name.endswith(ending)]
    return [
        key
        for key in sorted(keys, key=len)[:_MOST_GUESSES]
        if all(f"{key}.{name}" in available for name in missing)
        and not all(name.startswith(f"{key}.") for name in available)
    ]


class _Rule(NamedTuple):
    expression: str
    replacement: str

    def applied(self, shapes: Shapes) -> Shapes:
        replace = re.compile(self.expression).sub
        return {replace(self.replacement, name): shape for name, shape in shapes.items()}


def _guess_renames(wanted: Sequence[str], available: Shapes, own: Shapes) -> dict[str, str]:
    """Changes of prefix that find at least half of `wanted`, and that no other does as well."""

    def fit(renamed: Shapes) -> tuple[int, int]:
        if len(renamed) < len(available):  # two names have become one
            return 0, 0
        found = renamed.keys() & own.keys()
        return len(found), sum(renamed[name] == own[name] for name in found)

    rules: dict[str, str] = {}
    lacking = wanted
    while lacking and len(rules) < _MOST_GUESSES:
        trials = {rule: rule.applied(available) for rule in _rules_for(lacking, available, own)}
        fits = {rule: fit(renamed) for rule, renamed in trials.items()}
        best = max(fits, key=fits.__getitem__, default=None)
        if best is None or fits[best][0] <= fit(available)[0] or best.expression in rules:
            break
        rivals = [trials[rule] for rule in trials if fits[rule] == fits[best]]
        # Two rules may fill the same names from different tensors, as with two tables of one size.
        filled = trials[best].keys() & own.keys()
        if any(x.keys() & own.keys() == filled and x.keys() != trials[best].keys() for x in rivals):
            break
        rules[best.expression], available = best.replacement, trials[best]
        lacking = [name for name in lacking if name not in available]
    return rules if 2 * len(lacking) <= len(wanted) else {}


def _rules_for(lacking: Sequence[str], available: Shapes, own: Shapes) -> Iterator[_Rule]:
    """Rules that turn a spare name into a lacking one with the same ending, best first."""
    likeness: dict[tuple[tuple[str, ...], tuple[str, ...]], tuple[bool, int]] = {}
    for name in lacking[:_MOST_GUESSES]:
        ending = name.rpartition(".")[2]
        for other, shape in available.items():
            if other not in own and other.rpartition(".")[2] == ending:
                old, new = other.split("."), name.split(".")
                while old and new and old[-1] == new[-1]:
                    del old[-1], new[-1]
                if not (old and new and old[-1].isdigit() and new[-1].isdigit()):
                    rank = shape == own[name], name.count(".") - len(new)
                    likeness[tuple(old), tuple(new)] = rank
    for before, after in sorted(likeness, key=likeness.__getitem__, reverse=True)[:_MOST_TRIALS]:
        yield _rule("^", before, after)
        while before and after and before[0] == after[0]:
            before, after = before[1:], after[1:]
        if before:  # an optimizer or an EMA repeats the model's names further in
            yield _rule(r"\b", before, after)


def _rule(anchor: str, before: Sequence[str], after: Sequence[str]) -> _Rule:
    old, new = ("".join(f"{part}." for part in parts) for parts in (before, after))
    return _Rule(anchor + re.escape(old), new.replace("\\", r"\\"))


def _near_names(missing: Sequence[str], spare: Sequence[str]) -> str:
    from difflib import get_close_matches

    candidates = [name for name in spare[:_MOST_CANDIDATES] if len(name) < 200]
    return ", ".join(
        f"{near!r} for {name!r}"
        for name in missing[:_MOST_GUESSES]
        for near in get_close_matches(name, candidates, 1, 0.7)
    )
