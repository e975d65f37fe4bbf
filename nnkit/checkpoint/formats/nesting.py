"""Names the tensors in a nested file, and finds the part of it that holds the model."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias, TypeVar

from nnkit.checkpoint.formats.listing import Listing
from nnkit.checkpoint.formats.pickles import MOST_STEPS, Placeholder
from nnkit.checkpoint.manifest import Manifest
from nnkit.checkpoint.names import unknown_key

T = TypeVar("T")
Path: TypeAlias = tuple[str, ...]

MOST_DEPTH, MOST_VALUES, MOST_NAME_BYTES = 32, 250_000, 1 << 25
_USUAL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net")
_CONTAINERS = (dict, list, tuple, Placeholder)
_OF_A_MODULE = ("_parameters", "_buffers", "_modules")


def choose(root: object, kind: type[T], key: str | None) -> tuple[dict[str, T], Listing]:
    """The tensors under `key` by dotted name, and a listing of the rest. None picks the usual key.

    A flat file is taken whole, since the reader chooses a part of any flat format itself.
    """
    is_flat = type(root) is dict and all(type(value) is kind for value in root.values())
    leaves, key = list(_leaves(root, kind)), "" if is_flat else key
    paths = [path for path, value in leaves if type(value) is kind]
    prefix = _usual(paths) if key is None else f"{key}." if key else ""
    tensors: dict[str, T] = {}
    values, depth = {}, prefix.count(".")
    left_out: dict[str, None] = {}
    for path, value in leaves:
        inside = (name := ".".join(path)).startswith(prefix)
        if inside and type(value) is kind:
            if (short := name.removeprefix(prefix) if path else "tensor") in tensors:
                raise ValueError(f"two values have the name {name}")
            tensors[short] = value
        elif len(path) == 1 and type(value) in (bool, int, float, str):  # such as the epoch
            values[name] = str(value)
        else:
            left_out[".".join(path[: depth + 1] if inside else path[:1])] = None
    if key and not tensors:
        raise unknown_key(key, map(".".join, paths))
    return tensors, Listing("pytorch", {}, values, Manifest(), prefix[:-1], [*left_out], is_flat)


def _usual(paths: list[Path]) -> str:
    """The prefix of the model's weights: a usual key, or the only one that has tensors."""
    keys = {path[0] for path in paths if len(path) > 1}
    usual = keys.intersection(_USUAL_KEYS)
    if len(usual) != 1 and (len(keys) != 1 or any(len(path) == 1 for path in paths)):
        return ""
    (key,) = usual or keys
    return f"{key}.{_usual([path[1:] for path in paths if path[0] == key and len(path) > 1])}"


class _Place(NamedTuple):
    path: Path = ()
    depth: int = 0
    in_object: bool = False
    in_module: bool = False

    def below(self, key: str, is_object: bool, is_module: bool) -> "_Place":
        """A module's names are those of a flat state dict, so no key is chosen among them."""
        path = (*self.path[:-1], f"{self.path[-1]}.{key}") if self.in_module else (*self.path, key)
        in_object = not is_module and (self.in_object or is_object)
        return _Place(path, self.depth + 1, in_object, is_module)


def _leaves(root: object, kind: type) -> Iterator[tuple[Path, Any]]:
    """The tensors, and what holds none. Containers may be shared, so each measure has a limit.

    Objects refer to each other freely, so inside one only the shortest route to a thing is taken.
    """
    nearest = _holders(root, kind)
    pending: list[tuple[_Place, Any, bool]] = [(_Place(), root, isinstance(root, _CONTAINERS))]
    values = name_bytes = 0
    while pending:
        place, value, is_entered = pending.pop()
        name_bytes += sum(map(len, place.path)) + (len(value) if type(value) is str else 0)
        if name_bytes > MOST_NAME_BYTES:
            raise ValueError(
                f"its names and strings are over the limit of {MOST_NAME_BYTES:,} bytes"
            )
        is_module = _module_state(value) is not None
        if not is_entered:
            is_omitted = place.in_module and (is_module or value is None)
            if not (is_omitted or (isinstance(value, _CONTAINERS) and not value)):
                yield place.path, value
            continue
        if place.depth == MOST_DEPTH:
            raise ValueError(f"it nests deeper than the limit of {MOST_DEPTH}")
        children = _children(value)
        if (values := values + len(children)) > MOST_VALUES:
            raise ValueError(f"it has more than the limit of {MOST_VALUES:,} values")
        for key, child in reversed(children.items()):
            below = place.below(str(key), type(value) is Placeholder, is_module)
            enters = id(child) in nearest and (not below.in_object or nearest[id(child)] is value)
            pending.append((below, child, enters))


def _holders(root: object, kind: type) -> dict[int, object]:
    """For each container from which a tensor can be reached, its parent on a shortest route."""
    parents: dict[int, list[object]] = {id(root): [None]}
    queue, holders, count = [root], [], 0
    for value in queue:
        children = _children(value) if isinstance(value, _CONTAINERS) else {}
        if (count := count + len(children)) > MOST_STEPS:
            raise ValueError(f"its objects hold more than the limit of {MOST_STEPS:,} values")
        for child in children.values():
            if isinstance(child, _CONTAINERS):
                if id(child) not in parents:
                    queue.append(child)
                parents.setdefault(id(child), []).append(value)
        if kind in map(type, children.values()):
            holders.append(value)
    nearest: dict[int, object] = {}
    for value in holders:
        if value is not None and id(value) not in nearest:
            nearest[id(value)] = parents[id(value)][0]
            holders += parents[id(value)]
    return nearest


def _module_state(value: Any) -> dict[Any, Any] | None:
    state = value.state if type(value) is Placeholder else value
    is_module = type(state) is dict and all(type(state.get(x)) is dict for x in _OF_A_MODULE)
    return state if is_module else None


def _children(value: Any) -> dict[Any, Any]:
    """Those of a PyTorch module are what its `state_dict` visits, with None for what it omits."""
    if (state := _module_state(value)) is not None:
        parameters, buffers, modules = (state[x] for x in _OF_A_MODULE)
        omitted = state.get("_non_persistent_buffers_set")
        omitted = omitted if type(omitted) is dict else {}
        buffers = {key: None if key in omitted else x for key, x in buffers.items()}
        return {**parameters, **buffers, **modules}
    if type(value) is not Placeholder:
        return value if type(value) is dict else dict(enumerate(value))
    state = value.state
    if type(state) is tuple and [*map(type, state[:3])] in ([dict, dict], [type(None), dict]):
        state = (state[0] or {}) | state[1]  # a class with slots
    attributes = state if type(state) is dict else {} if state is None else {"state": state}
    arguments = () if value.entries else value.arguments
    return {**dict(enumerate([*arguments, *value.items])), **attributes, **value.entries}
