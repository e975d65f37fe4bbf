"""Names, and selection by pattern.

A pattern is a glob over dotted names, in which `*` crosses dots. It also selects whatever lies
under a match, and it matches a tied field by any of its names.
"""

from collections.abc import Iterable, Sequence

from nnkit.checkpoint.names import Patterns, picked
from nnkit.errors import ArgumentError
from nnkit.fields.stateful import Stateful
from nnkit.visitors.members import Member, Tree, members
from nnkit.visitors.walk import Kinds, walk

__all__ = ["Patterns", "names", "restricted", "select", "select_modules", "selected"]


def names(tree: Tree, of: Kinds | None = None) -> list[str]:
    """The names of the parameters and buffers, or of the kinds that `of` picks as in `walk`."""
    return [name for name, _ in walk(tree, of=of)]


def select(tree: Tree, *patterns: str) -> list[str]:
    """The names of the parameters and buffers that match. Raises if a pattern matches nothing."""
    chosen = selected(members(tree), patterns)
    return [name for name in names(tree) if name in chosen]


def select_modules(tree: Tree, patterns: Patterns) -> list[str]:
    """The names of the modules inside `tree` that match. Raises if a pattern matches none."""
    modules = [x for x in members(tree) if isinstance(x.item, Stateful) and x.name]
    chosen = selected(modules, patterns)
    return [module.name for module in modules if module.name in chosen]


def selected(
    candidates: Sequence[Member], patterns: Patterns, elsewhere: Iterable[str] = ()
) -> set[str]:
    """The first names of the candidates that match. A pattern must match here or `elsewhere`."""
    first_name = {name: member.name for member in candidates for name in member.names}
    return {first_name[name] for name in picked(patterns, list(first_name), elsewhere)}


def restricted(candidates: Sequence[Member], only: Patterns | None) -> set[str]:
    """The first names of the candidates that `only` chooses. None chooses all."""
    if only is None:
        return {member.name for member in candidates}
    if not (chosen := selected(candidates, only)):
        raise ArgumentError("`only` holds no pattern, so it chooses nothing; for all, pass None")
    return chosen
