"""Puts state into a tree. Everything is read and checked before anything changes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nnkit import checkpoint
from nnkit.autograd import edits
from nnkit.autograd.streams import RandomStream, rng
from nnkit.autograd.tensor import Tensor
from nnkit.checkpoint.files import PathLike
from nnkit.checkpoint.manifest import ScalarValue
from nnkit.errors import CheckpointError, DTypeError, PrecisionError
from nnkit.fields.stateful import Stateful
from nnkit.fields.tensors import Field
from nnkit.visitors.build import Build
from nnkit.visitors.members import Member, ScalarSlot, Tree, stored_members
from nnkit.visitors.names import Patterns, abridged, as_patterns, matching, restricted, selected
from nnkit.visitors.offer import Offer, Stored


@dataclass
class LoadReport:
    """Names of tensors that were `loaded`, and of those among them that were `cast`; of members
    that were `skipped`; of what the file held and was allowed to be `unexpected`; and the old and
    new value of each of the `changed_scalars`."""

    loaded: list[str] = field(default_factory=list)
    cast: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    changed_scalars: dict[str, tuple[ScalarValue, ScalarValue]] = field(default_factory=dict)


class Load(Build):
    """Takes values from an offer, builds what it need not hold, and notes every misfit."""

    visits_absent = True

    def __init__(self, offer: Offer, chosen: set[str], skipped: set[str]) -> None:
        super().__init__()
        self.offer, self.chosen, self.skipped = offer, chosen, skipped
        self.owners = {name.rpartition(".")[0] for name in offer.names}
        self.report = LoadReport()
        self.claimed: set[Stored] = set()
        self.missing: list[str] = []
        self.misfits: list[str] = []
        self.unfilled: list[Member] = []

    def visit(self, member: Member, *others: Any) -> Any:
        if isinstance(member.item, Stateful):
            return None
        saved = getattr(member.item, "persistent", True)
        found = self.offer.find(member.names) if saved else []
        self.claimed.update(found)
        if member.name not in self.chosen:
            return None
        if member.name in self.skipped:
            self.report.skipped.append(member.name)
        elif found:
            try:
                return self._take(member, found)
            except (DTypeError, PrecisionError, _Misfit) as error:
                self.misfits.append(str(error))
        elif saved and self._is_required(member):
            self.missing.append(member.name)
        elif isinstance(member.item, Field) and member.item.lazy:
            if not (member.item.is_empty or member.item.derivable):
                self.report.skipped.append(member.name)
            return member.item.placeholder()
        self.unfilled.append(member)
        return None

    def fill(self, member: Member) -> Any:
        """The value of a member that the file does not give, or None to keep its own."""
        if member.name in self.skipped or getattr(member.item, "persistent", True):
            return super().visit(member)
        return member.item.draw(self.seed, member.name)

    def _is_required(self, member: Member) -> bool:
        if isinstance(member.item, Field):  # one owner's lazy buffers come all or none
            has_neighbours = any(name.rpartition(".")[0] in self.owners for name in member.names)
            return not member.item.lazy or (has_neighbours and not member.item.derivable)
        if isinstance(member.item, RandomStream):  # adding a dropout layer invalidates no weights
            return member.item is rng
        return self.offer.has_scalars

    def _take(self, member: Member, found: Sequence[Stored]) -> Any:
        name, item = member.name, member.item
        kind = "tensor" if isinstance(item, Field) else "scalar"
        kind = "stream" if isinstance(item, RandomStream) else kind
        if any(stored.kind != kind for stored in found):
            raise _Misfit(f"{name!r} is a {kind} here, but not in the file")
        value = self.offer.read(found[0])
        for stored in found[1:]:
            if not _same(value, self.offer.read(stored)):
                raise _Misfit(f"{found[0].name!r} and {stored.name!r} are tied here, but differ")
        if isinstance(item, ScalarSlot):
            value = item.admit(value, repr(name))
            if not _same(value, item.get()):
                self.report.changed_scalars[name] = item.get(), value
        elif isinstance(item, Field):
            if value.shape != item.shape:
                raise _Misfit(f"{name!r} has shape {item.shape} here, but {value.shape} is stored")
            if value.is_floating != item.is_floating:
                raise _Misfit(f"{name!r} is {item.dtype} here, but {value.dtype} is stored")
            self.report.loaded.append(name)
            if self.offer.dtype_of(found[0]) != item.dtype:
                self.report.cast.append(name)
            value = item._fit(value, repr(name))
        return value


class _Misfit(Exception):
    pass


def _same(first: Any, second: Any) -> bool:
    if not isinstance(first, Tensor):
        return repr(first) == repr(second)  # NaN equals itself here
    if first.shape != second.shape:
        return False
    return bool(((first == second) | ((first != first) & (second != second))).all())


def load(
    tree: Tree,
    path: PathLike,
    only: Patterns | None = None,
    rename: Mapping[str, str] | None = None,
    skip: Patterns = (),
    allow_unexpected: Patterns = (),
    *,
    verify: bool = True,
) -> LoadReport:
    """Loads a safetensors file, casting to each field's dtype. The tree may be empty.

    `only` loads the members that match, strictly, and leaves the rest untouched. `rename` maps
    regular expressions to replacements, applied in order to the file's names. Members that match
    `skip` keep their values, or are built if empty. Names in the file that the tree lacks must
    match `allow_unexpected`. Raises `CheckpointError`, and changes nothing, if anything is amiss.
    """
    with checkpoint.open(path, verify) as file:
        return load_state_dict(tree, file, only, rename, skip, allow_unexpected)


def load_state_dict(
    tree: Tree,
    arrays: Mapping[str, Any],
    only: Patterns | None = None,
    rename: Mapping[str, str] | None = None,
    skip: Patterns = (),
    allow_unexpected: Patterns = (),
) -> LoadReport:
    """`load`, from a mapping of names to arrays."""
    edits.forbid_while_tracing("which checkpoint is loaded")
    if not isinstance(arrays, Mapping):
        raise DTypeError(f"expected a mapping of names to arrays, got {type(arrays).__name__}")
    offer, everything = Offer(arrays, rename), stored_members(tree)
    only = only if only is None else as_patterns(only)
    skip, allow_unexpected = as_patterns(skip), as_patterns(allow_unexpected)
    selected(everything, allow_unexpected, offer.names)
    loader = Load(offer, restricted(everything, only), selected(everything, skip, offer.names))
    changes = loader.changes(tree)

    spare = [name for name, item in offer.stored.items() if item not in loader.claimed]
    spare = loader.report.unexpected = matching(only or "*", spare)
    allowed = {*matching(allow_unexpected, spare), *matching(skip, spare)}
    refused = [
        name for name in spare if name not in allowed and offer.stored[name].kind != "stream"
    ]
    if loader.missing or loader.misfits or refused:
        raise CheckpointError(_explain(offer.origin, loader.missing, refused, loader.misfits))

    for member in loader.unfilled:  # only now, so that a refused file draws no seed
        if (value := loader.fill(member)) is not None:
            changes.set_tensor(member.item, value, member.name)
    changes.commit()
    return loader.report


def _explain(origin: str, missing: list[str], unexpected: list[str], misfits: list[str]) -> str:
    lines = [f"{origin} does not fit, so nothing was loaded:"]
    lines += [f"  missing: {abridged(missing)}"] if missing else []
    lines += [f"  unexpected: {abridged(unexpected)}"] if unexpected else []
    lines += [f"  {misfit}" for misfit in misfits]
    if rename := _guess_rename(missing, unexpected):
        lines.append(f"The names differ by a prefix; pass rename={rename!r}")
    elif missing or misfits:
        lines.append("To keep the model's own values for these, pass their patterns as skip=")
    else:
        lines.append("To ignore these, pass their patterns as allow_unexpected=")
    return "\n".join(lines)


def _guess_rename(missing: list[str], unexpected: list[str]) -> dict[str, str] | None:
    for name in missing[:20]:
        for offered in unexpected:
            if offered.endswith(f".{name}"):
                return {"^" + re.escape(offered.removesuffix(name)): ""}
            if name.endswith(f".{offered}"):
                return {"^": name.removesuffix(offered)}
    return None
