"""Arguments and results of transformed functions: tensors in tuples, lists and dicts."""

from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import fields, is_dataclass
from typing import Any

from nnkit.autograd.tensor import Tensor
from nnkit.core.conversion import snapshot
from nnkit.core.promotion import as_tensor
from nnkit.errors import StructureError


def _children(tree: Any) -> dict[Any, Any] | None:
    if isinstance(tree, Mapping):
        return dict(tree.items())
    if is_dataclass(tree) and not isinstance(tree, type):
        return {x.name: getattr(tree, x.name) for x in fields(tree) if not x.metadata.get("static")}
    return dict(enumerate(tree)) if isinstance(tree, list | tuple) else None


def _rebuilt(tree: Any, children: dict[Any, Any]) -> Any:
    """`Gradients` becomes a dict, since its shapes may have changed."""
    if isinstance(tree, Mapping):
        return children
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))(children.values())
    twin = copy(tree)
    for name, child in children.items():
        object.__setattr__(twin, name, child)
    return twin


def _outline(tree: Any) -> str:
    if (children := _children(tree)) is None:
        return type(tree).__name__
    return (
        f"a {type(tree).__name__} of {[*children] if isinstance(tree, Mapping) else len(children)}"
    )


def leaves(tree: Any, like: Tensor | None = None) -> list[Tensor]:
    """As tensors."""
    return [snapshot(as_tensor(x, like)) for x in beside(tree, tree, "")]


def beside(tree: Any, prefix: Any, name: str) -> list[Any]:
    """For each leaf, what `prefix` has there or above it."""
    children, given = _children(tree), _children(prefix)
    if given is not None and (children is None or children.keys() != given.keys()):
        raise StructureError(f"expected {name} to be like {_outline(tree)}, got {_outline(prefix)}")
    if children is None:
        return [] if tree is None else [prefix]
    parts = dict.fromkeys(children, prefix) if given is None else given
    return [x for key, child in children.items() for x in beside(child, parts[key], name)]


def matching(tree: Any, like: Any, name: str) -> list[Any]:
    """The leaves of a tree that must be `like` another, in the order of that one."""
    found = beside(like, tree, name)
    if len(found) != len(beside(tree, tree, name)) or any(x is None for x in found):
        raise StructureError(f"expected {name} to be like {_outline(like)}, got {_outline(tree)}")
    return found


def filled(tree: Any, values: Iterable[Any], shares: bool = False) -> Any:
    """The tree with these leaves. If it `shares`, a part in which none is new is not copied."""
    remaining = iter(values)
    if (children := _children(tree)) is None:
        return None if tree is None else next(remaining)
    new = {key: filled(child, remaining, shares) for key, child in children.items()}
    is_same = shares and all(new[key] is child for key, child in children.items())
    return tree if is_same else _rebuilt(tree, new)
