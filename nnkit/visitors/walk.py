"""`walk`: the members of a tree as rows, with other trees in lockstep."""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress, repeat
from typing import Any, TypeAlias

from nnkit.autograd.variable import Variable
from nnkit.checkpoint.names import abridged
from nnkit.errors import ArgumentError, StructureError
from nnkit.fields.scalars import Scalar
from nnkit.fields.stateful import Stateful
from nnkit.fields.tensors import Buffer, Field
from nnkit.visitors.members import Member, ScalarSlot, Tree, grouped, has_ties, paths
from nnkit.visitors.snapshots import frozen

Kinds: TypeAlias = type | tuple[type, ...]


def walk(tree: Tree, *others: Tree, of: Kinds | None = None) -> Iterator[tuple[Any, ...]]:
    """Rows `(name, field, *other_fields)`, matched by name. What is tied comes once.

    `of` is `Parameter`, `Buffer`, `Scalar`, a module class, or a tuple of these; the default is
    parameters and buffers. An other tree may be None, which fills its column with None.
    Raises `StructureError`, before any row, if names, shapes or ties differ between the trees.
    """
    kinds = (Field,) if of is None else of if isinstance(of, tuple) else (of,)
    for kind in kinds:
        if not (isinstance(kind, type) and issubclass(kind, Variable | Scalar | Stateful)):
            raise ArgumentError(
                f"expected Parameter, Buffer, Scalar or a Module class, got {kind!r}"
            )
    kinds = tuple(ScalarSlot if kind is Scalar else kind for kind in kinds)
    names, items = _paths_to(kinds, tree)
    if not (others or ScalarSlot in kinds or has_ties(items)):
        return zip(names, items, strict=True)
    rows = _beside(grouped(names, items), others, kinds, False, _live)
    return iter([(member.name, member.value, *values) for member, values in rows])


def lockstep(
    tree: Tree,
    others: Sequence[Tree],
    kinds: Kinds,
    with_absent: bool = False,
    snapshots: bool = False,
) -> Iterator[tuple[Member, Sequence[Any]]]:
    """Each member of the given kinds, with the values that the other trees have in its place.

    With `snapshots`, those are twins of the other trees' fields, as they were at one moment.
    """
    own = grouped(*_paths_to(kinds, tree, with_absent))
    return _beside(own, others, kinds, with_absent, frozen if snapshots else _live)


def is_absent(item: object) -> bool:
    """Whether this is a lazy buffer that nobody has assigned to."""
    return isinstance(item, Field) and item.lazy and item.is_empty


def _paths_to(kinds: Kinds, tree: Tree, with_absent: bool = False) -> tuple[list[str], list[Any]]:
    names, items = paths(tree)
    classes = list(map(type, items))
    wanted = {each: issubclass(each, kinds) for each in set(classes)}
    mask = list(map(wanted.__getitem__, classes))
    if not with_absent and any(wanted[each] and issubclass(each, Buffer) for each in wanted):
        mask = [keep and not is_absent(item) for keep, item in zip(mask, items, strict=True)]
    return list(compress(names, mask)), list(compress(items, mask))


def _beside(
    members: Iterator[Member],
    others: Sequence[Tree],
    kinds: Kinds,
    with_absent: bool,
    read: Callable[[list[Member]], list[Any]],
) -> Iterator[tuple[Member, Sequence[Any]]]:
    if not others:
        return zip(members, repeat(()))
    own = list(members)
    columns = [
        [None] * len(own)
        if other is None
        else read(_match(own, grouped(*_paths_to(kinds, other, with_absent))))
        for other in others
    ]
    return zip(own, zip(*columns, strict=True), strict=True)


def _live(members: list[Member]) -> list[Any]:
    return [member.value for member in members]


def _match(own: list[Member], others: Iterator[Member]) -> list[Member]:
    by_name = {name: member for member in others for name in member.names}
    if odd := by_name.keys() ^ {name for member in own for name in member.names}:
        raise StructureError(f"the trees differ: only one has {abridged(sorted(odd))}")
    for member in own:
        other = by_name[member.name]
        if set(member.names) != set(other.names):
            raise StructureError(
                f"the trees are tied differently: {member.names} in one, {other.names} in the other"
            )
        if _outline(member) != _outline(other):
            raise StructureError(
                f"the trees differ: {member.name!r} is {_outline(member)} in one, "
                f"and {_outline(other)} in the other"
            )
    return [by_name[member.name] for member in own]


def _outline(member: Member) -> str:
    if isinstance(member.item, Field):
        return f"a tensor of shape {member.item.shape}"
    return "a module" if isinstance(member.item, Stateful) else f"a {type(member.value).__name__}"
