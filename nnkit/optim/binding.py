"""Pairs a tree's parameters with their state and settings, and knows how long that holds."""

import threading
from collections.abc import Iterable
from functools import lru_cache
from operator import is_
from typing import Any, NamedTuple, TypeAlias

from nnkit.autograd.gradients import Gradients
from nnkit.autograd.tensor import Tensor
from nnkit.autograd.variable import Variable
from nnkit.core import edits
from nnkit.core.modes import untraced
from nnkit.errors import GradientError
from nnkit.fields.construction import construction
from nnkit.fields.stateful import Stateful, reachable
from nnkit.fields.tensors import Parameter
from nnkit.graph.dtypes import FLOAT16
from nnkit.interrupts import atomic
from nnkit.ops.row_sparse import RowSparseGradient
from nnkit.optim.groups import Grouping, Rate
from nnkit.optim.rule import RuleWithOptions
from nnkit.optim.slots import Slots
from nnkit.visitors.members import Member, Tree, members


class Bound(NamedTuple):
    """A trainable parameter. `fields` are those that its update writes.

    Parameters of one `family` share a plan, and those with one `key` its binding. The key is None
    for a rule that cannot be traced once.
    """

    name: str
    parameter: Parameter
    fields: list[Variable]
    rule: RuleWithOptions
    lr: Rate | None
    lr_scale: float
    family: object
    key: object


# A parameter, its gradient's values and, if that is row-sparse, its indices.
Job: TypeAlias = tuple[Bound, Tensor, Tensor | None]


class _Searching(threading.local):
    owners: tuple[int, ...] = ()  # the ids of the optimizers that are listing their parameters


searching = _Searching()


def search(tree: Tree, owner: object) -> tuple[list[Member], list[Any]]:
    """The parameters of a tree that may hold its optimizer, and the lists and dicts in it."""
    searching.owners += (id(owner),)
    try:
        found = members(tree)
        modules = [member.item for member in found if isinstance(member.item, Stateful)]
        held = [value for module in modules for _, value in module._members()]
    finally:
        searching.owners = searching.owners[:-1]
    containers = [x for x in reachable([tree, *held]) if isinstance(x, list | dict)]
    return [x for x in found if isinstance(x.item, Parameter)], containers


def _contents(containers: list[Any]) -> list[object]:
    contents: list[object] = []
    for container in containers:
        contents += [container, *container]
        if isinstance(container, dict):
            contents += container.values()
    return contents


@lru_cache(4096)
def _key(rule: RuleWithOptions, name: str, *types: object) -> object:
    """One object for equal arguments, which each step can then look up by identity."""
    return object()


class Binding:
    """It holds until a module or a field's type is edited, or a list or dict in the tree changes.

    It has slots alone, so compiled functions do not guard it. They guard the tree themselves.
    """

    __slots__ = ("_containers", "_contents", "_edit", "_may_step", "bound", "unused")

    def __init__(self, unused: Iterable[str] = ()) -> None:
        self._edit: object = None
        self.unused = list(unused)

    def __reduce__(self) -> tuple[object, ...]:
        return Binding, (self.unused,)  # a copy binds for itself

    def holds(self, to_step: bool) -> bool:
        if self._edit is not edits.latest or (to_step and not self._may_step):
            return False
        contents = _contents(self._containers)
        return len(contents) == len(self._contents) and all(map(is_, contents, self._contents))

    @atomic()
    def renew(
        self, tree: Tree, owner: object, grouping: Grouping, slots: Slots, to_step: bool
    ) -> None:
        """Brings the state in `slots` up to date with the tree as it is now.

        A visit may find the tree in passing, so only a step checks the groups and frees masters.
        """
        edit, self._edit = edits.latest, None
        self._may_step: bool = to_step
        parameters, self._containers = search(tree, owner)
        if to_step:
            grouping.require_fit(parameters)
        self._contents = _contents(self._containers)
        trained = []  # a thread that saves may get here while another is reading `self.bound`
        with untraced():
            for member, slot in zip(parameters, slots.match(parameters), strict=True):
                rule, lr, lr_scale = grouping.settings(member)
                fields = slot.follow(rule.state(), to_step)
                if not member.item.frozen:
                    name, parameter = member.name, member.item
                    # Only a float16 update has a check, whose error names the parameter.
                    named = name if parameter.dtype == FLOAT16 else ""
                    types = [(field.shape, field.dtype) for field in fields]
                    key = _key(rule, named, *types) if rule.is_pure else None
                    settings = rule, lr, lr_scale, (rule, named), key
                    trained.append(Bound(name, parameter, fields, *settings))
        self.bound: list[Bound] = trained
        self._edit = None if construction.ids else edit  # constructors edit unmarked

    def jobs(self, grads: Gradients) -> tuple[list[Job], list[str]]:
        """The parameters that have a gradient, each with it; and the names of the others."""
        jobs: list[Job] = []
        unused = []
        for bound in self.bound:
            if bound.parameter not in grads:
                unused.append(bound.name)
                continue
            gradient = grads.stored(bound.parameter)
            if type(gradient) is not RowSparseGradient:
                jobs.append((bound, gradient, None))  # type: ignore[arg-type]
            elif bound.rule.touched_rows_only:
                rows = gradient.merged()
                jobs.append((bound, rows.values, rows.indices))
            else:
                jobs.append((bound, gradient.dense(), None))
        if not jobs:
            raise GradientError(
                "no parameter of this optimizer has a gradient: they are all frozen, or the loss "
                "came from another model"
            )
        return jobs, unused
