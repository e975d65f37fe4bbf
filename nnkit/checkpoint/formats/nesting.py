"""Names the tensors in a nested file, and finds the part of it that holds the model."""

from collections.abc import Iterator
from typing import Any, TypeAlias, TypeVar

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
_ALIASES, _PACKED = "_flat_weights", "_packed_params"  # of recurrent and of quantized layers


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


def _leaves(root: object, kind: type) -> Iterator[tuple[Path, Any]]:
    """The tensors, and what is not entered. Containers may be shared, so each measure has a limit.

    Objects refer to each other freely, so under each key of the root, each is entered only once.
    """
    holders = _holders(root, kind)
    entered: set[tuple[Path, int]] = set()
    pending: list[tuple[Path, int, Any, bool, bool]] = [((), 0, root, True, False)]
    values = name_bytes = 0

    def enters(path: Path, value: object) -> bool:
        if id(value) not in holders or value is root or (path[:1], id(value)) in entered:
            return False
        if type(value) is Placeholder and _module_state(value) is None:
            entered.add((path[:1], id(value)))
        return True

    while pending:
        path, depth, value, is_entered, in_module = pending.pop()
        name_bytes += sum(map(len, path)) + (len(value) if type(value) is str else 0)
        if name_bytes > MOST_NAME_BYTES:
            raise ValueError(
                f"its names and strings are over the limit of {MOST_NAME_BYTES:,} bytes"
            )
        if not (is_entered and isinstance(value, _CONTAINERS)):
            is_empty = isinstance(value, _CONTAINERS) and not value
            if not is_empty and (not in_module or type(value) is kind or id(value) in holders):
                yield path, value
            continue
        if depth == MOST_DEPTH:
            raise ValueError(f"it nests deeper than the limit of {MOST_DEPTH}")
        children, omitted = _children(value)
        if (values := values + len(children) + len(omitted)) > MOST_VALUES:
            raise ValueError(f"it has more than the limit of {MOST_VALUES:,} values")
        # A module's names are those of a flat state dict, so no key is chosen among them.
        outer, start = (path[:-1], f"{path[-1]}.") if in_module else (path, "")
        in_module = in_module or _module_state(value) is not None
        for key, child in omitted.items():
            if type(child) is kind or id(child) in holders:
                pending.append(((*outer, f"{start}{key}"), depth + 1, ..., False, False))
        for key, child in reversed(children.items()):
            route = (*outer, f"{start}{key}")
            pending.append((route, depth + 1, child, enters(route, child), in_module))


def _holders(root: object, kind: type) -> set[int]:
    """The identities of the containers from which a tensor can be reached."""
    parents: dict[int, list[object]] = {id(root): []}
    queue: list[object] = [root] if isinstance(root, _CONTAINERS) else []
    holders, count = [], 0
    for value in queue:
        children = [child for part in _children(value) for child in part.values()]
        if (count := count + len(children)) > MOST_STEPS:
            raise ValueError(f"its objects hold more than the limit of {MOST_STEPS:,} values")
        for child in children:
            if isinstance(child, _CONTAINERS):
                if id(child) not in parents:
                    queue.append(child)
                parents.setdefault(id(child), []).append(value)
        if kind in map(type, children):
            holders.append(value)
    for value in holders:
        holders += parents.pop(id(value), ())
    return set(map(id, holders))


def _module_state(value: object) -> dict[Any, Any] | None:
    """A module of torch.fx has it as an argument, and one of torch.compile has the original."""
    if type(value) is not Placeholder:
        return None
    first = value.arguments[0] if value.arguments else None
    if value.name == "torch._dynamo.eval_frame.OptimizedModule":
        return {"_parameters": {}, "_buffers": {}, "_modules": {"_orig_mod": first}}
    for state in (value.state, first):
        if type(state) is dict and all(type(state.get(x)) is dict for x in _OF_A_MODULE):
            return state
    return None


def _children(value: Any) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """What is read, and the rest: for a PyTorch module, what its `state_dict` omits."""
    if (state := _module_state(value)) is not None:
        hidden = state.get("_non_persistent_buffers_set")
        children = dict(state["_parameters"])
        omitted = {key: x for key, x in state.items() if key not in (*_OF_A_MODULE, _ALIASES)}
        for key, buffer in state["_buffers"].items():
            (omitted if type(hidden) is dict and key in hidden else children)[key] = buffer
        if _PACKED in omitted:
            children[_PACKED] = omitted.pop(_PACKED)
        return children | state["_modules"], omitted
    if type(value) is not Placeholder:
        return value if type(value) is dict else dict(enumerate(value)), {}
    state = value.state
    if type(state) is tuple and [*map(type, state[:3])] in ([dict, dict], [type(None), dict]):
        state = (state[0] or {}) | state[1]  # a class with slots
    attributes = state if type(state) is dict else {} if state is None else {"state": state}
    arguments = () if value.entries else value.arguments
    return {**dict(enumerate([*arguments, *value.items])), **attributes, **value.entries}, {}
