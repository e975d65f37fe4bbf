"""A table of a tree's fields."""

from io import StringIO

from nnkit.fields.tensors import Field
from nnkit.interrupts import uninterrupted
from nnkit.visitors.count import num_parameters
from nnkit.visitors.describe import notes, printable
from nnkit.visitors.members import Member, ScalarSlot, Tree
from nnkit.visitors.walk import lockstep


class Summary(str):
    """Text that a prompt or a notebook shows as it is."""

    __repr__ = str.__str__


def summary(tree: Tree) -> Summary:
    """Each field's path, shape, dtype, bytes, ties and frozen state. Needs no `build`."""
    with uninterrupted():
        from rich.console import Console
        from rich.table import Column, Table

    inside = [member for member, _ in lockstep(tree, (), (Field, ScalarSlot))]
    columns = "name", "kind", "shape", "dtype", Column("bytes", justify="right"), "notes"
    table = Table(*columns, box=None, pad_edge=False)
    for member in inside:
        table.add_row(*map(printable, _row(member)))
    text = StringIO()
    Console(
        file=text, width=10_000, color_system=None, markup=False, emoji=False, force_jupyter=False
    ).print(table)
    size = sum(item.nbytes for item, _ in inside if isinstance(item, Field))
    totals = (
        f"{num_parameters(tree):,} parameters, {num_parameters(tree, trainable=True):,} trainable; "
        f"{size:,} bytes with buffers"
    )
    return Summary("\n".join([*map(str.rstrip, text.getvalue().splitlines()), totals]))


def _row(member: Member) -> list[str]:
    value, ties = member.value, [f"tied to {name}" for name in member.names[1:]]
    if not isinstance(value, Field):
        remarks = ", ".join([repr(value), *ties])
        return [member.name, "Scalar", "", type(value).__name__, "", remarks]
    facts = type(value).__name__, str(value.shape), value.dtype.name, f"{value.nbytes:,}"
    return [member.name, *facts, ", ".join([*notes(value), *ties])]
