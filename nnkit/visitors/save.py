"""Takes a tree's state out: into a file, or into arrays."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from nnkit import checkpoint
from nnkit.autograd.streams import RandomStream
from nnkit.autograd.tensor import Tensor
from nnkit.checkpoint.files import PathLike
from nnkit.checkpoint.manifest import Manifest, ScalarValue
from nnkit.errors import EmptyFieldError
from nnkit.fields.stateful import Stateful
from nnkit.fields.tensors import Field
from nnkit.visitors.members import Member, Tree, stored_members
from nnkit.visitors.names import Patterns, restricted
from nnkit.visitors.visitor import Visitor


class Collect(Visitor):
    """Gathers what a checkpoint holds, for all members or for those with the given names."""

    def __init__(self, chosen: set[str] | None = None) -> None:
        self.chosen = chosen
        self.tensors: dict[str, Tensor] = {}
        self.scalars: dict[str, ScalarValue] = {}
        self.streams: dict[str, list[int]] = {}
        self.ties: dict[str, str] = {}
        self.full_precision: list[str] = []

    def visit(self, member: Member, *others: Any) -> None:
        if isinstance(member.item, Stateful) or not getattr(member.item, "persistent", True):
            return
        if self.chosen is None or member.name in self.chosen:
            self.ties.update(dict.fromkeys(member.names[1:], member.name))
            super().visit(member)

    def visit_tensor(self, name: str, tensor: Field) -> None:
        if tensor.is_empty:
            raise EmptyFieldError(f"{name!r} has no value yet; call build() or load() first")
        self.tensors[name] = tensor.detach()
        if tensor.full_precision:
            self.full_precision.append(name)

    def visit_scalar(self, name: str, value: ScalarValue) -> None:
        self.scalars[name] = value

    def visit_stream(self, name: str, stream: RandomStream) -> None:
        if not stream.is_empty:
            self.streams[name] = stream.tolist()


def save(
    tree: Tree,
    path: PathLike,
    only: Patterns | None = None,
    *,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes the tree, or the members that match `only`, as one safetensors file.

    The file is replaced atomically and durably, and equal state gives equal bytes.
    """
    everything = stored_members(tree)
    for member in everything:  # first, since starting one draws from `nn.rng`
        if isinstance(member.item, RandomStream):
            member.item.ensure_started()
    state = Collect(restricted(everything, only))
    state.apply(tree)
    manifest = Manifest(
        None, state.scalars, state.streams, state.ties, sorted(state.full_precision)
    )
    checkpoint.write(path, state.tensors, metadata, manifest=manifest)


def state_dict(tree: Tree) -> dict[str, NDArray[Any]]:
    """The tensors that `save` would write, as independent NumPy arrays."""
    state = Collect()
    state.apply(tree)
    return {name: tensor.numpy() for name, tensor in state.tensors.items()}
