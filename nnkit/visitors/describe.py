"""A tree in words, for `repr`."""

from nnkit.errors import StructureError
from nnkit.fields.tensors import Field
from nnkit.visitors.members import Member, ScalarSlot, Tree, members
from nnkit.visitors.walk import is_absent


def describe(tree: Tree) -> str:
    """The class of the tree, then a line for each field and module in it."""
    try:
        inside = [member for member in members(tree) if member.name and not is_absent(member.item)]
    except StructureError as error:
        return f"{type(tree).__name__}(malformed: {error})"
    lines = "".join(f"  {' = '.join(member.names)}: {_summary(member)}\n" for member in inside)
    return f"{type(tree).__name__}(" + (f"\n{lines})" if lines else ")")


def _summary(member: Member) -> str:
    item = member.item
    if isinstance(item, ScalarSlot):
        return repr(item.get())
    if not isinstance(item, Field):
        return type(item).__name__
    notes = [
        *([item.device] if item.device != "cpu" else []),
        *(["empty"] if item.is_empty else []),
        *(["frozen"] if getattr(item, "frozen", False) else []),
    ]
    return ", ".join([f"{type(item).__name__} {item.dtype}{list(item.shape)}", *notes])
