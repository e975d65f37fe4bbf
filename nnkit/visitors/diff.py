"""Compares two trees by name."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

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


def diff(a: Tree, b: Tree, tolerance: float = 0.0) -> dict[str, Difference]:
    """The tensors and scalars that differ, by name; empty if none does. The trees may be any two.

    Elements count as equal within the absolute `tolerance`, and NaN equals NaN.
    """
    first, second = ([x for x, _ in lockstep(tree, (), (Field, ScalarSlot))] for tree in (a, b))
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
    if isinstance(a, Field):
        if difference := _compare_fields(a, b, tolerance):
            return difference
    elif not Scalar.same(a, b):
        return Difference("values", a, b)
    tied_alike = set(first.names) == set(second.names)
    return None if tied_alike else Difference("ties", first.names, second.names)


def _compare_fields(a: Field, b: Field, tolerance: float) -> Difference | None:
    if a.shape != b.shape:
        return Difference("shape", a.shape, b.shape)
    if a.is_empty != b.is_empty:
        return Difference("emptiness", a.is_empty, b.is_empty)
    if not a.is_empty and (difference := _compare_values(a, b, tolerance)):
        return difference
    return None if a.dtype == b.dtype else Difference("dtype", a.dtype.name, b.dtype.name)


def _compare_values(a: Field, b: Field, tolerance: float) -> Difference | None:
    x, y = a.numpy(), b.numpy()
    with np.errstate(all="ignore"):
        if x.dtype != y.dtype and (a.is_floating or b.is_floating):
            x, y = x.astype(np.float64), y.astype(np.float64)
        unequal = (x != y) & ((x == x) | (y == y))
        exact = np.float64 if a.is_floating or b.is_floating else object  # Python's integers
        x, y = x[unequal].astype(exact), y[unequal].astype(exact)
        distances = np.abs(x - y).astype(np.float64)
    if (distances <= tolerance).all():
        return None
    worst = distances.argmax()  # the first NaN, if there is one
    return Difference("values", x.item(worst), y.item(worst), distances.item(worst))
