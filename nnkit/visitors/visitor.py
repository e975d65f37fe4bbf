"""`Visitor`: the base of everything that is done to a whole tree."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, ClassVar, TypeVar

from nnkit.autograd.streams import RandomStream
from nnkit.autograd.variable import Variable
from nnkit.checkpoint.manifest import ScalarValue
from nnkit.core.modes import no_grad
from nnkit.core.promotion import TensorLike
from nnkit.fields.stateful import Stateful
from nnkit.fields.tensors import Field
from nnkit.visitors.changes import Changes
from nnkit.visitors.members import Member, ScalarSlot, Tree
from nnkit.visitors.walk import lockstep

T = TypeVar("T")

_HOOKS: dict[type, str] = {
    Field: "visit_tensor",
    ScalarSlot: "visit_scalar",
    Stateful: "visit_module",
    RandomStream: "visit_stream",
}


class Visitor:
    """Override the hooks that you need. Each is called once per member, however it is tied.

    What a hook returns becomes the field's value, or replaces the module; None keeps it. Hooks
    record no gradients, and all of them see the tree as it was before the visit. `others` are the
    members in the same place of the other trees.
    """

    visits_absent: ClassVar[bool] = False  # lazy buffers that are still empty
    _snapshots_others: ClassVar[bool] = False  # `others` are then twins, of one moment's fields
    _keeps_schemes: ClassVar[bool] = True  # what a hook returns is quantized as its field is

    def visit_tensor(self, name: str, tensor: Field, *others: Any, **_: Any) -> TensorLike | None:
        """Visits a parameter or buffer. A returned tensor brings its dtype and device with it."""
        return None

    def visit_scalar(self, name: str, value: Any, *others: Any, **_: Any) -> ScalarValue | None:
        return None

    def visit_module(self, name: str, module: Any, *others: Any, **_: Any) -> Stateful | None:
        """Comes before the module's contents, which are not visited if it is replaced."""
        return None

    def visit_stream(
        self, name: str, stream: RandomStream, *others: Any, **_: Any
    ) -> TensorLike | None:
        """Visits the key and counter of a random layer."""
        return None

    def visit(self, member: Member, *others: Any) -> Any:
        """Calls the fitting hook. Override it to see every member, with all of its names."""
        item, names = member
        if isinstance(item, Field) and not others:  # a call with `*` takes twice as long
            return self.visit_tensor(names[0], item)
        hook = next(hook for kind, hook in _HOOKS.items() if isinstance(item, kind))
        return getattr(self, hook)(names[0], member.value, *others)

    def apply(self, tree: T, *others: Tree) -> T:
        """Changes `tree` and returns it. If a hook raises, nothing is changed."""
        changed: T = self.changes(tree, *others).commit()
        return changed

    def map(self, tree: T, *others: Tree) -> T:
        """A changed, independent tree with the same classes, scalars and ties."""
        changed: T = self.changes(tree, *others).for_a_copy().commit()
        return changed

    def changes(self, tree: Tree, *others: Tree) -> Changes:
        """Runs the hooks, and returns what they ask for without doing it."""
        changes = Changes(tree, self._keeps_schemes)
        with no_grad():
            if self._overrides("visit_module"):
                changes.catching_freezes(partial(self._gather, changes, tree, others))
            else:
                self._gather(changes, tree, others)
        return changes

    def _gather(self, changes: Changes, tree: Tree, others: Sequence[Tree]) -> None:
        replaced: set[str] = set()
        rows = lockstep(tree, others, self._kinds(), self.visits_absent, self._snapshots_others)
        for member, values in rows:
            item, names = member
            if replaced and all(_lies_under(replaced, name) for name in names):
                continue
            result = self.visit(member, *values) if values else self.visit(member)
            if result is None or result is item:
                continue
            if isinstance(item, Variable):
                changes.set_tensor(item, result, names[0])
            elif isinstance(item, ScalarSlot):
                changes.set_scalar(item, result, names[0])
            else:
                changes.set_module(item, result, names[0])
                replaced.update(name and f"{name}." for name in names)

    def _kinds(self) -> tuple[type, ...]:
        """The kinds of member that have a hook. Only those must match between trees."""
        sees_all = self._overrides("visit")
        return tuple(kind for kind, hook in _HOOKS.items() if sees_all or self._overrides(hook))

    def _overrides(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Visitor, hook)


def _lies_under(prefixes: set[str], name: str) -> bool:
    holders = accumulate((f"{key}." for key in name.split(".")[:-1]), initial="")
    return not prefixes.isdisjoint(holders)
