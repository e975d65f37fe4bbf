"""Finds the state dict among the dicts and lists of a training checkpoint."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from nnkit.checkpoint.names import unknown_key

MOST_DEPTH, MOST_VALUES, MOST_NAME_BYTES = 32, 250_000, 1 << 25
_USUAL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net")


class Choice(NamedTuple):
    key: str
    tensors: dict[str, Any]
    values: dict[str, str]  # the plain ones at the top, such as the epoch
    left_out: list[str]
    is_flat: bool  # whether the file is just a dict of these tensors


def choose(root: object, kind: type, key: str | None) -> Choice:
    """The values of type `kind` under `key`, by dotted name. None picks the usual key."""
    leaves = dict(_unique(_leaves(root)))
    paths = [path for path, value in leaves.items() if type(value) is kind]
    prefix = _usual(paths) if key is None else f"{key}." if key else ""
    tensors = {
        ".".join(path).removeprefix(prefix) if path else "tensor": leaves[path]
        for path in paths
        if ".".join(path).startswith(prefix)
    }
    if key and not tensors:
        raise unknown_key(key, map(".".join, paths))
    values, depth = {}, prefix.count(".")
    left_out: dict[str, None] = {}
    for path, value in leaves.items():
        inside = ".".join(path).startswith(prefix)
        if len(path) == 1 and type(value) in (bool, int, float, str):
            values[path[0]] = str(value)
        elif not (inside and type(value) is kind):
            left_out[".".join(path[: depth + 1] if inside else path[:1])] = None
    is_flat = type(root) is dict and all(type(value) is kind for value in root.values())
    return Choice(prefix[:-1], tensors, values, list(left_out), is_flat and not prefix)


def _usual(paths: list[tuple[str, ...]]) -> str:
    """The prefix of the model's weights: a usual key, or the only one that has tensors."""
    keys = {path[0] for path in paths if len(path) > 1}
    usual = keys.intersection(_USUAL_KEYS)
    if len(usual) != 1 and (len(keys) != 1 or any(len(path) == 1 for path in paths)):
        return ""
    (key,) = usual or keys
    return f"{key}.{_usual([path[1:] for path in paths if path[0] == key and len(path) > 1])}"


def _leaves(root: object) -> Iterator[tuple[tuple[str, ...], object]]:
    """A pickle can share and nest containers, so every measure of the walk has a limit."""
    pending: list[tuple[tuple[str, ...], int, object]] = [((), 0, root)]
    values = name_bytes = 0
    while pending:
        path, length, value = pending.pop()
        name_bytes += length + (len(value) if isinstance(value, str) else 0)
        if name_bytes > MOST_NAME_BYTES:
            raise ValueError(
                f"its names and strings are over the limit of {MOST_NAME_BYTES:,} bytes"
            )
        if not isinstance(value, dict | list | tuple):
            yield path, value
            continue
        if len(path) == MOST_DEPTH:
            raise ValueError(f"it nests deeper than the limit of {MOST_DEPTH}")
        if (values := values + len(value)) > MOST_VALUES:
            raise ValueError(f"it has more than the limit of {MOST_VALUES:,} values")
        for key, child in reversed(
            list(value.items() if type(value) is dict else enumerate(value))
        ):
            pending.append(((*path, str(key)), length + len(str(key)) + 1, child))


def _unique(leaves: Iterator[tuple[tuple[str, ...], object]]) -> Iterator[Any]:
    names = set()
    for path, value in leaves:
        if (name := ".".join(path)) in names:
            raise ValueError(f"two values have the name {name}")
        names.add(name)
        yield path, value
