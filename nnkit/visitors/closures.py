"""Finds the functions in a tree that hold on to its parts, where no visitor can change them."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import NamedTuple

from nnkit.autograd.variable import Variable
from nnkit.errors import StructureError
from nnkit.fields.stateful import STATE, Stateful, contents, reachable
from nnkit.visitors.members import Tree, paths


class Hold(NamedTuple):
    function: str  # its name in the tree
    part: Stateful | Variable
    is_closure: bool  # a deep copy follows methods and partials, but never a closure


def holds(tree: Tree) -> list[Hold]:
    """Each field or module of `tree` that a function in it reaches, through any wrappers."""
    found: list[Hold] = []

    def note(name: str, value: object, in_module: bool) -> None:
        if callable(value):
            reached = list(reachable([value], _inside))
            functions = [x for x in reached if isinstance(x, FunctionType)]
            enclosed = set(map(id, reachable(functions, _inside)))
            found.extend(Hold(name, x, id(x) in enclosed) for x in reached if isinstance(x, STATE))

    inside = set(map(id, paths(tree, note, settings=False)[1]))
    return [hold for hold in found if id(hold.part) in inside]


def reaches_state(function: object) -> bool:
    return any(isinstance(x, STATE) for x in reachable([function], _inside))


def refuse_closures(tree: Tree) -> None:
    """Python copies a function by reference, so a copy's closure would still use the original."""
    for hold in holds(tree):
        if hold.is_closure:
            raise StructureError(
                f"the function {hold.function!r} closes over a part of this tree, so a copy would "
                "go on using the original; use a method or a module, and wrap it where it is called"
            )


def _inside(value: object) -> Iterator[object]:
    yield from contents(value)
    if isinstance(value, FunctionType):
        yield from (value.__defaults__, value.__kwdefaults__)
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # an empty cell
                yield cell.cell_contents
    elif isinstance(value, MethodType):
        yield value.__self__
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif callable(value):
        yield getattr(value, "__wrapped__", None)
