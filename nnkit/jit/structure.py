"""Flattens arguments and results into their tensors and a hashable tree structure of all else."""

import enum
import math
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import repeat
from pathlib import PosixPath, PurePosixPath, PureWindowsPath, WindowsPath
from threading import local
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnkit.autograd.gradients import Gradients
from nnkit.backends.devices import device_name
from nnkit.core.storage import TensorBase
from nnkit.errors import CompileError
from nnkit.fields.stateful import Stateful, StatefulType, holds_state
from nnkit.graph.ir import digest
from nnkit.graph.sizes import Size, Symbolic, current, fixed, is_symbolic

# Exact types: a user's subclass may hold more than its `repr` shows.
_PLAIN = frozenset(
    {type(None), type(...), bool, int, float, complex, str, bytes, range, slice}
    | {PurePosixPath, PureWindowsPath, PosixPath, WindowsPath}
)


def is_literal(value: object) -> bool:
    """Whether `value` cannot change, and is known by its type and its `repr`."""
    if isinstance(value, np.generic) and not is_symbolic(value):
        return type(value) is value.dtype.type is not np.void  # a record is a view
    return type(value) in _PLAIN or isinstance(value, enum.Enum | np.dtype)


def same(first: object, second: object) -> bool:
    """Unlike `==`, tells 1 from 1.0 and 0.0 from -0.0, finds NaN in NaN, and runs no user code."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, types.MethodType | types.BuiltinMethodType):  # each lookup makes a new one
        return first == second
    return is_literal(first) and repr(first) == repr(second)


def summary(value: object) -> object:
    """What must be equal for two objects to play the same part in two traces, their insides apart.

    A function may make an object anew on each call, and keep it.
    """
    if is_symbolic(value):
        return Static(fixed(value))
    if isinstance(value, tuple):
        return tuple(map(summary, tuple.__iter__(value)))
    if isinstance(value, TensorBase) and not value.is_mutable:
        return digest(value._data) if type(value._data) is np.ndarray else None
    if is_literal(value) or isinstance(value, TensorBase | type | types.ModuleType):
        return Static(value)
    if isinstance(value, int | float | str):  # a subclass
        return type(value), value.__getnewargs__()
    return Static(value.__code__) if isinstance(value, types.FunctionType) else type(value)


class Static:
    """A dictionary key for a plain value, or else for one particular object."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return hash(repr(self.value)) if is_literal(self.value) else id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and same(self.value, other.value)

    def __repr__(self) -> str:
        return repr(self.value) if is_literal(self.value) else f"a {type(self.value).__name__}"


# A structure is a tuple, since those hash and compare fast. It is one of:
#   (ARRAY, shape, dtype, type), where the type may be a number's, or another library's array
#   (TENSOR, shape, dtype, device, role), where the role is UNTRACKED, LEAF or INTERIOR
#   (AGAIN, position), for what is among the leaves already
#   (STATIC, Static(value)), for a plain value, a field, a module or any other object
#   (NUMBER, Static(value)), for a number that is symbolic in a trace
#   (SEQUENCE, type, children, attributes) or (PAIRS, type, keys and values in turn, attributes),
#   where each attribute is a name and a structure
Structure: TypeAlias = tuple[Any, ...]
ARRAY, TENSOR, AGAIN, STATIC, SEQUENCE, PAIRS, NUMBER = range(7)
UNTRACKED, LEAF, INTERIOR = "", "requiring a gradient", "with a history"


class Call(NamedTuple):
    """All that chooses among a function's traces, short of guards."""

    grad_enabled: bool
    positional: tuple[Structure, ...]
    named: Structure

    def arguments(
        self, leaves: list[Any], make: Callable[[Structure], Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        positional = [unflatten(x, leaves, make) for x in self.positional]
        return positional, unflatten(self.named, leaves, make)

    def generalized(self, symbol: Callable[[Any], Any]) -> "Call":
        """With what `symbol` gives for each size, float and positive integer."""
        positional = tuple([_generalized(x, symbol) for x in self.positional])
        return Call(self.grad_enabled, positional, _generalized(self.named, symbol))


def _generalized(structure: Structure, symbol: Callable[[Any], Any]) -> Structure:
    tag = structure[0]
    if tag in (ARRAY, TENSOR):  # a later axis of size 1 is mostly there to broadcast
        sizes = [symbol(n) if n > (axis > 0) else n for axis, n in enumerate(structure[1])]
        return tag, tuple(sizes), *structure[2:]
    if tag == STATIC and _may_vary(value := structure[1].value):
        return NUMBER, Static(symbol(value))
    if tag not in (SEQUENCE, PAIRS):
        return structure
    _, kind, children, attributes = structure
    values = [
        x if tag == PAIRS and n % 2 == 0 else _generalized(x, symbol)
        for n, x in enumerate(children)
    ]
    return (
        tag,
        kind,
        tuple(values),
        tuple([(name, _generalized(x, symbol)) for name, x in attributes]),
    )


def _may_vary(value: Any) -> bool:
    """Each such value equals only itself, as 0.0 does once -0.0 is left out."""
    if type(value) in (float, np.float32, np.float64):
        return math.isfinite(value) and bool(value or math.copysign(1, value) > 0)
    return type(value) in (int, np.int32, np.int64) and value > 0


def flatten(value: Any, leaves: list[Any], positions: dict[int, int] | None = None) -> Structure:
    """Appends to `leaves` whatever in `value` has an identity that matters, each once.

    Those are the arrays, the tensors, and the containers that can change and are not empty.
    `positions` finds them by their ids.
    """
    kind = type(value)
    if kind is str or isinstance(kind, StatefulType):
        return STATIC, Static(value)
    if kind is Size or kind is Symbolic:
        return (
            (STATIC, Static(current(value))) if value.symbols.is_sealed else (NUMBER, Static(value))
        )
    if positions is None:
        positions = {}
        for position, leaf in enumerate(leaves):
            positions[id(leaf)] = position
    if id(value) in positions:
        return AGAIN, positions[id(value)]
    leaf = value
    if kind is np.ndarray:
        leaf = value if value.dtype.isnative else _byte_swapped(value)
        structure: Structure = ARRAY, leaf.shape, leaf.dtype, kind
    elif issubclass(kind, TensorBase):
        if value.is_mutable:
            return STATIC, Static(value)
        data = value._data
        if value.is_weak:
            structure = ARRAY, data.shape, data.dtype, value.__class__
        else:
            role = UNTRACKED if not value._tracked else LEAF if value._source is None else INTERIOR
            structure = TENSOR, data.shape, data.dtype, device_name(data), role
    elif issubclass(kind, (tuple, list, dict)):
        return _flatten_container(value, leaves, positions)
    elif is_literal(value) or issubclass(kind, (type, np.generic)):
        return STATIC, Static(fixed(value) if kind is slice else value)
    elif issubclass(kind, Gradients):
        items = [flatten(x, leaves, positions) for pair in value.stored_items() for x in pair]
        return PAIRS, kind, tuple(items), ()
    elif issubclass(kind, types.SimpleNamespace) or hasattr(kind, "__dataclass_fields__"):
        return _flatten_record(value, leaves, positions)
    elif hasattr(kind, "__array__"):
        if issubclass(kind, np.ma.MaskedArray):
            raise CompileError("a compiled function takes no masked array; pass x.filled(value)")
        leaf = np.asarray(value)
        leaf = leaf if leaf.dtype.isnative else _byte_swapped(leaf)
        structure = ARRAY, leaf.shape, leaf.dtype, np.ndarray if kind is np.memmap else kind
    else:
        return STATIC, Static(value)
    positions[id(value)] = len(leaves)
    leaves.append(leaf)
    return structure


def _byte_swapped(array: Any) -> Any:
    copy = array.astype(array.dtype.newbyteorder("="))
    copy.flags.writeable = False  # no write would reach the original
    return copy


def _flatten_record(value: Any, leaves: list[Any], positions: dict[int, int]) -> Structure:
    """A dataclass or a namespace is taken apart if it is a batch, not a trainer or a setting."""
    if not holds_state(value):
        count, known = len(leaves), len(positions)
        structure = _flatten_container(value, leaves, positions)
        if _holds_arrays(structure):
            return structure
        del leaves[count:]
        while len(positions) > known:
            positions.popitem()
    return STATIC, Static(value)


def _holds_arrays(structure: Structure) -> bool:
    if structure[0] not in (SEQUENCE, PAIRS):
        return structure[0] not in (STATIC, NUMBER)
    return any(map(_holds_arrays, (*structure[2], *[child for _, child in structure[3]])))


def _flatten_container(value: Any, leaves: list[Any], positions: dict[int, int]) -> Structure:
    """Reads what it stores, past any method that a subclass overrides."""
    kind: Any = type(value)
    attributes: dict[str, Any] = {}
    if kind is tuple or kind is list:
        tag, items = SEQUENCE, value
    elif kind is dict:
        tag, items = PAIRS, [item for pair in value.items() for item in pair]
    else:
        base = _anatomy(kind)[0]
        tag, items = (SEQUENCE, [*base.__iter__(value)]) if base in (tuple, list) else (PAIRS, [])
        if issubclass(base, dict):
            items = [item for pair in base.items(value) for item in pair]
        attributes = attributes_of(value)
    if (items or attributes) and not issubclass(kind, tuple):
        positions[id(value)] = len(leaves)
        leaves.append(value)
    children = tuple([flatten(item, leaves, positions) for item in items])
    if not attributes:
        return tag, kind, children, ()
    named = [(name, flatten(item, leaves, positions)) for name, item in attributes.items()]
    return tag, kind, children, tuple(named)


@lru_cache(256)
def _anatomy(kind: Any) -> tuple[Any, Callable[..., Any]]:
    """The built-in container that a class extends, and what allocates an instance."""
    base = next(x for x in (tuple, list, OrderedDict, dict, object) if issubclass(kind, x))
    allocators = (vars(x).get("__new__") for x in kind.__mro__)
    return base, next(x for x in allocators if isinstance(x, types.BuiltinFunctionType))


@lru_cache(256)
def slots_of(kind: Any) -> dict[str, Any]:
    """Not those of nnkit's modules and tensors, which hold no settings."""
    return {
        name: member
        for base in kind.__mro__[::-1]
        if ("__slots__" in vars(base) or base is defaultdict) and base not in (Stateful, TensorBase)
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType
    }


def attributes_of(value: object) -> dict[str, Any]:
    """Those in its `__dict__` and in its slots, past any `__getattribute__` of its class."""
    kind: Any = type(value)
    found = dict(vars(value)) if issubclass(kind, local) else {}
    if kind.__dictoffset__ and not issubclass(kind, local):
        with suppress(AttributeError):  # a class in C may hide it
            found |= object.__getattribute__(value, "__dict__")
    for name, slot in slots_of(kind).items():
        with suppress(AttributeError):  # it was never set
            found[name] = slot.__get__(value)
    return found


def unflatten(structure: Structure, leaves: list[Any], make: Callable[[Structure], Any]) -> Any:
    """The inverse of `flatten`, which appends each new leaf to `leaves`.

    `make` is called for each of them in turn, and gives those that are arrays or tensors.
    """
    tag = structure[0]
    if tag in (ARRAY, TENSOR):
        leaves.append(make(structure))
        return leaves[-1]
    if tag == AGAIN:
        return leaves[structure[1]]
    if tag == STATIC:
        return structure[1].value
    if tag == NUMBER:
        return current(structure[1].value)
    _, kind, children, attributes = structure
    if kind is tuple:
        return tuple([unflatten(child, leaves, make) for child in children])
    items = map(unflatten, children, repeat(leaves), repeat(make))
    if issubclass(kind, Gradients):
        return kind(zip(items, items, strict=True))
    base, allocate = _anatomy(kind)  # a constructor may want other arguments, or do more
    result = allocate(kind, list(items)) if base is tuple else allocate(kind)
    if (children or attributes) and base is not tuple:
        make(structure)
        leaves.append(result)
        if base is list:
            base.extend(result, items)
        else:
            for key in items:
                base.__setitem__(result, key, next(items))
    for name, child in attributes:
        if slot := slots_of(kind).get(name):
            slot.__set__(result, unflatten(child, leaves, make))
        else:
            vars(result)[name] = unflatten(child, leaves, make)
    return result


def parts(structure: Structure, path: str) -> Iterator[tuple[str, Structure]]:
    """Each part of a structure, under a path such as `batch['x']`. Containers come emptied."""
    if structure[0] not in (SEQUENCE, PAIRS):
        yield path, structure
        return
    tag, kind, children, attributes = structure
    yield path, (tag, kind, len(children) // (2 if tag == PAIRS else 1) + len(attributes))
    if tag == SEQUENCE:
        for position, child in enumerate(children):
            yield from parts(child, f"{path}[{position}]")
    else:
        for key, child in zip(children[::2], children[1::2], strict=True):
            yield from parts(key, f"a key of {path}")
            yield from parts(child, f"{path}[{in_words(next(parts(key, path))[1])}]")
    for name, child in attributes:
        yield from parts(child, f"{path}.{name}")


def in_words(part: Structure) -> str:
    if part[0] == ARRAY:
        kind = "an array" if part[3] is np.ndarray else f"a {part[3].__name__}"
        return f"{kind} {part[2]}{list(part[1])}"
    if part[0] == TENSOR:
        return " ".join([f"a tensor {part[2]}{list(part[1])}", *part[3:]]).strip()
    if part[0] in (SEQUENCE, PAIRS):
        return f"a {part[1].__name__} of {part[2]}"
    return repr(part[1]) if part[0] in (STATIC, NUMBER) else "one that was passed already"
