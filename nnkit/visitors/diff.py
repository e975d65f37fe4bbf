"""Compares two trees by name."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from nnkit.autograd.variable import Variable
from nnkit.checkpoint.blocks import Blockwise, from_device
from nnkit.checkpoint.comparing import gap_between, require_tolerances
from nnkit.fields.scalars import Scalar
from nnkit.fields.tensors import Field
from nnkit.visitors.members import Member, ScalarSlot, Tree
from nnkit.visitors.snapshots import frozen
from nnkit.visitors.walk import lockstep


class Difference(NamedTuple):
    """What differs, and what each tree has. For tensors, `first` and `second` of `"values"` are the
    two elements that lie farthest apart, and `largest` is their distance."""

    what: Literal["presence", "kind", "shape", "emptiness", "values", "dtype", "ties"]
    first: object
    second: object
    largest: float | None = None


def diff(
    a: Tree, b: Tree, tolerance: float = 0.0, *, streams: bool = False
) -> dict[str, Difference]:
    """The tensors and scalars that differ, by name; empty if none does. The trees may be any two.

    Floats count as equal within the absolute `tolerance`, and NaN equals NaN. With `streams`,
    random state is compared too, as it is between files.
    """
    require_tolerances(tolerance=tolerance)
    kinds = (Variable if streams else Field, ScalarSlot)
    first, second = ([x for x, _ in lockstep(tree, (), kinds)] for tree in (a, b))
    values = iter(frozen(first + second))
    ours, theirs = _by_name(first, values), _by_name(second, values)
    differences, compared = {}, set()
    for name in {**ours, **theirs}:
        if name not in ours or name not in theirs:
            differences[name] = Difference("presence", name in ours, name in theirs)
        elif (pair := (ours[name].name, theirs[name].name)) not in compared:
            compared.add(pair)
            if difference := _compare(ours[name], theirs[name], tolerance):
                differences[name] = difference
    return differences


def _by_name(members: list[Member], values: Iterator[Any]) -> dict[str, Member]:
    held = [Member(next(values), member.names) for member in members]
    return {name: member for member in held for name in member.names}


def _compare(first: Member, second: Member, tolerance: float) -> Difference | None:
    a, b = first.value, second.value
    if type(a) is not type(b):
        return Difference("kind", type(a).__name__, type(b).__name__)
    if not isinstance(a, Variable):
        if not Scalar.same(a, b):
            return Difference("values", a, b)
    elif a.shape != b.shape:
        return Difference("shape", a.shape, b.shape)
    elif a.is_empty != b.is_empty:
        return Difference("emptiness", a.is_empty, b.is_empty)
    elif not a.is_empty and (gap := gap_between(_blocks(a), _blocks(b), atol=tolerance)).number:
        return Difference("values", gap.first, gap.second, gap.largest)
    elif a.scheme != b.scheme:
        return Difference("dtype", str(a.scheme or a.dtype), str(b.scheme or b.dtype))
    elif a.dtype != b.dtype:
        return Difference("dtype", a.dtype.name, b.dtype.name)
    tied_alike = set(first.names) == set(second.names)
    return None if tied_alike else Difference("ties", first.names, second.names)


def _blocks(field: Variable) -> Blockwise:
    return from_device(field._array(), "a field")
