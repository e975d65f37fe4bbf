"""Chooses names by pattern, and changes them by regular expression."""

import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import translate
from typing import Any, TypeAlias

from nnkit.errors import ArgumentError, CheckpointError

Patterns: TypeAlias = str | Iterable[str]


def as_patterns(patterns: Patterns) -> list[str]:
    single = isinstance(patterns, str) or not isinstance(patterns, Iterable)
    listed: list[Any] = [patterns] if single else list(patterns)
    if not all(isinstance(pattern, str) for pattern in listed):
        raise ArgumentError(f'expected patterns such as "head" or "*.bias", got {patterns!r}')
    return listed


def matching(patterns: Patterns, names: Iterable[str]) -> list[str]:
    globs = [glob for pattern in as_patterns(patterns) for glob in (pattern, f"{pattern}.*")]
    expression = re.compile("|".join(map(translate, globs)))
    return [name for name in names if expression.match(name)] if globs else []


def picked(patterns: Patterns, names: Sequence[str], elsewhere: Iterable[str] = ()) -> set[str]:
    """The names that match. Raises if a pattern matches none, here or `elsewhere`."""
    chosen: set[str] = set()
    for pattern in as_patterns(patterns):
        if not (found := matching(pattern, names)) and not matching(pattern, elsewhere):
            raise _unmatched(pattern, names)
        chosen.update(found)
    return chosen


def _unmatched(pattern: str, names: Sequence[str]) -> ArgumentError:
    return ArgumentError(
        f"the pattern {pattern!r} matches nothing; the names are {abridged([*filter(None, names)])}"
    )


def renaming(
    rules: Mapping[str, str], names: Iterable[str], strict: bool = False
) -> dict[str, str]:
    """What each name becomes when every regular expression in turn is replaced.

    If `strict`, one that matches no name raises.
    """
    if not isinstance(rules, Mapping):
        raise ArgumentError(f'expected rename={{"old": "new"}}, got {rules!r}')
    renamed = {name: name for name in names}
    for expression, replacement in rules.items():
        try:
            pattern, before = re.compile(expression), list(renamed.values())
            renamed = {old: pattern.sub(replacement, new) for old, new in renamed.items()}
        except (re.error, IndexError, TypeError) as error:
            raise ArgumentError(f"cannot rename by {expression!r}: {error}") from None
        if strict and not any(map(pattern.search, before)):
            raise _unmatched(expression, before)
    return renamed


def collision(first: str, second: str, name: str) -> CheckpointError:
    return CheckpointError(f"rename turns both {first!r} and {second!r} into {name!r}")


def unknown_key(key: str, names: Iterable[str]) -> ArgumentError:
    listed = abridged(list(dict.fromkeys(x.partition(".")[0] for x in names if "." in x)))
    others = f"the keys are {listed}" if listed else "the file has no parts"
    return ArgumentError(f"no tensors lie under the key {key!r}; {others}")


def abridged(names: Sequence[str], most: int = 20) -> str:
    """The first names, quoted so that one from a file cannot put control codes on a terminal."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(f"{name!r:.200}" for name in names[:most]) + rest
