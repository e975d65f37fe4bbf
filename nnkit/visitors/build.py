"""Fills fields by their reset rules. Each draws from a stream made of the seed and its name."""

from functools import cached_property
from typing import Any, TypeVar

from nnkit.autograd import streams
from nnkit.autograd.streams import RandomStream, as_seed
from nnkit.autograd.tensor import Tensor
from nnkit.core import edits
from nnkit.fields.origins import Origin
from nnkit.fields.tensors import Field
from nnkit.interrupts import atomic
from nnkit.visitors.members import Member, ScalarSlot
from nnkit.visitors.visitor import Visitor
from nnkit.visitors.walk import walk

T = TypeVar("T")


class Build(Visitor):
    def __init__(self, seed: int | None = None) -> None:
        self._is_repeatable = True
        self._draw: int | None = None
        if seed is not None:
            self.seed = as_seed(seed)

    @cached_property
    def seed(self) -> int:
        """The seed is drawn at first need, so a build that fills nothing leaves `nn.rng` alone."""
        self._is_repeatable = streams.is_seeded()
        self._draw = int(streams.rng._data[1]) if self._is_repeatable else None
        return streams.draw_seed()

    def _drawn(self, name: str, tensor: Field) -> Tensor:
        value = tensor.draw(self.seed, name)
        is_known = self._is_repeatable and tensor.persistent
        tensor.origin = Origin.of(value._data, self._draw) if is_known else None
        return value

    def visit_tensor(self, name: str, tensor: Field) -> Tensor | None:
        return self._drawn(name, tensor) if tensor.is_empty and not tensor.lazy else None

    def visit_stream(self, name: str, stream: RandomStream) -> Tensor | None:
        return stream.start(self.seed, name) if stream.is_empty else None


class Reset(Build):
    def visit_tensor(self, name: str, tensor: Field) -> Tensor:
        return tensor.placeholder() if tensor.lazy else self._drawn(name, tensor)

    def visit_stream(self, name: str, stream: RandomStream) -> Tensor:
        return stream.start(self.seed, name)

    def visit(self, member: Member, *others: Any) -> Any:
        if isinstance(member.item, ScalarSlot):
            return member.item.owner._initial_scalars[member.item.key]
        return super().visit(member)


def build(tree: T, seed: int | None = None) -> T:
    """Fills the fields that are still empty. With no seed, one is drawn from `nn.rng`."""
    return Build(seed).apply(tree)


def reset(tree: T, seed: int | None = None) -> T:
    """Refills every field, and gives every scalar the value that its constructor gave it."""
    edits.forbid_while_tracing("a model's initial state")
    changes = Reset(seed).changes(tree)
    with atomic():
        changes.commit()
        for _, field in walk(tree):
            field.resets += 1
        edits.note()
    return tree
