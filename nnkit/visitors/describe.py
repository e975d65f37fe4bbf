"""A tree in words, for `repr`: a line for each module, with runs of equal ones folded."""

from inspect import isroutine
from itertools import groupby
from textwrap import indent
from typing import Any, NamedTuple

from nnkit.errors import StructureError
from nnkit.fields.stateful import Stateful
from nnkit.fields.tensors import Field
from nnkit.visitors.members import ScalarSlot, paths
from nnkit.visitors.walk import is_absent

_LONGEST_LINE = 200


class _Entry(NamedTuple):
    prefix: str
    module: Stateful
    contents: list[tuple[str, Any]]  # each key with its text, or with its own entry


def describe(module: Stateful) -> str:
    try:
        names, items = paths(module)
    except StructureError as error:
        return f"{type(module).__name__}(malformed: {error})"
    holders = [_Entry("", module, [])]
    first_names: dict[int, str] = {}
    for name, item in zip(names[1:], items[1:], strict=True):
        while not name.startswith(holders[-1].prefix):
            holders.pop()
        key, contents = name.removeprefix(holders[-1].prefix), holders[-1].contents
        first = first_names.setdefault(id(item), name)
        if isinstance(item, Stateful):
            holders.append(_Entry(f"{name}.", item, []))
        if first != name:
            contents.append((key, f"<tied to {printable(first)}>"))
        elif isinstance(item, Stateful):
            contents.append((key, holders[-1]))
        elif isinstance(item, ScalarSlot):
            contents.append((key, repr(item.get())))
        elif isinstance(item, Field) and not is_absent(item):
            contents.append((key, " ".join([f"{item.dtype}{list(item.shape)}", *notes(item)])))
    return _text(holders[0])


def _text(entry: _Entry) -> str:
    module, title = entry.module, type(entry.module).__name__
    settings = [
        f"{printable(key)}={printable(value.__name__ if isroutine(value) else repr(value))}"
        for key, value in vars(module).items()
        if _is_setting(key, value) and key not in module._scalars()
    ]
    texts = [(printable(key), x if isinstance(x, str) else _text(x)) for key, x in entry.contents]
    if not any(isinstance(x, _Entry) for _, x in entry.contents):
        line = ", ".join([*settings, *(f"{key}={text}" for key, text in texts)])
        if len(line) <= _LONGEST_LINE:
            return f"{title}({line})"
    lines = [", ".join(settings)] if settings else []
    for (_, text), run in groupby(texts, lambda pair: (_series(pair[0]), pair[1])):
        keys = [key for key, _ in run]
        lines.append(
            f"{keys[0]}: {text}"
            if len(keys) == 1
            else f"{keys[0]} to {keys[-1]}: {len(keys)} x {text}"
        )
    return "\n".join([f"{title}(", *(indent(line, "  ") for line in lines), ")"])


def _series(key: str) -> tuple[str, bool]:
    """A key that is equal for the items of one list."""
    stem = key.rstrip("0123456789")
    return stem, stem == key


def _is_setting(key: str, value: object) -> bool:
    if key.startswith("_") or (key == "training" and value is True):
        return False
    parts = value if type(value) is tuple and 0 < len(value) <= 8 else (value,)
    return isroutine(value) or all(type(part) in (bool, int, float, str) for part in parts)


def notes(field: Field) -> list[str]:
    """What is unusual about a field."""
    flags = {
        str(field.scheme): field.scheme is not None,
        field.device: field.device != "cpu",
        "empty": field.is_empty,
        "frozen": field.trains and not field.requires_grad,
        "unsaved": not field.persistent,
    }
    return [note for note, applies in flags.items() if applies]


def printable(text: str) -> str:
    """The text, with control codes escaped."""
    return text if text.isprintable() else repr(text)
