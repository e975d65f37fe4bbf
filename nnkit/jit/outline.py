"""Splits arguments and results into their tensors and a hashable outline of everything else."""

import dataclasses
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnkit.autograd.base import TensorBase
from nnkit.autograd.gradients import Gradients
from nnkit.autograd.operands import as_plain
from nnkit.backends.devices import device_name
from nnkit.fields.stateful import Stateful, holds_state
from nnkit.graph.dtypes import as_dtype
from nnkit.jit.values import Known, is_plain

# An outline is a tuple, since those hash and compare fast. It is one of:
#   (ARRAY, shape, dtype)
#   (TENSOR, shape, dtype, device, role), where the role is UNTRACKED, LEAF or INTERIOR
#   (AGAIN, position), for a tensor that requires a gradient and is among the leaves already
#   (KNOWN, Known(value)), for a plain value, a field, a module or any other object
#   (SEQUENCE, type, children) or (PAIRS, type, keys and values in turn)
Outline: TypeAlias = tuple[Any, ...]
ARRAY, TENSOR, AGAIN, KNOWN, SEQUENCE, PAIRS = range(6)
UNTRACKED, LEAF, INTERIOR = "", "requiring a gradient", "with a history"


class Call(NamedTuple):
    """All that chooses among a function's traces, short of guards."""

    recording: bool
    positional: tuple[Outline, ...]
    named: Outline

    def arguments(
        self, leaves: list[Any], make: Callable[[Outline], Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        return [join(x, leaves, make) for x in self.positional], join(self.named, leaves, make)


def split(value: Any, leaves: list[Any]) -> Outline:
    """Appends each array and tensor in `value` to `leaves`."""
    kind = type(value)
    if kind is np.ndarray:
        dtype = value.dtype
        if not (dtype.isnative and value.flags.c_contiguous):
            return split(np.array(value, as_dtype(dtype), order="C"), leaves)
        leaves.append(value)
        return ARRAY, value.shape, dtype
    if isinstance(value, TensorBase) and not value.is_mutable:
        return _split_tensor(value, leaves)
    if isinstance(value, tuple | list):
        return SEQUENCE, kind, tuple([split(item, leaves) for item in value])
    if is_plain(value) or isinstance(value, Stateful | TensorBase | type | np.generic):
        return KNOWN, Known(value)
    pairs: list[tuple[Any, Any]]
    if isinstance(value, dict):
        pairs = list(value.items())
    elif isinstance(value, Gradients):
        pairs = value.stored_items()
    elif isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(value):
        names = getattr(value, "__dict__", None) or getattr(value, "__dataclass_fields__", ())
        pairs = [(name, getattr(value, name)) for name in names]
        if holds_state(value) or not any(_holds_arrays(item) for _, item in pairs):
            return KNOWN, Known(value)  # a trainer or a configuration, not a batch
    elif hasattr(value, "__array__"):
        return split(as_plain(value), leaves)
    else:
        return KNOWN, Known(value)
    return PAIRS, kind, tuple([split(item, leaves) for pair in pairs for item in pair])


def _holds_arrays(value: object) -> bool:
    leaves: list[Any] = []
    split(value, leaves)
    return bool(leaves)


def _split_tensor(tensor: TensorBase, leaves: list[Any]) -> Outline:
    role = UNTRACKED
    if tensor._tracked:  # gradients go by identity
        for position, leaf in enumerate(leaves):
            if leaf is tensor:
                return AGAIN, position
        role = LEAF if tensor._source is None else INTERIOR
    leaves.append(tensor)
    data = tensor._data
    return TENSOR, data.shape, data.dtype, device_name(data), role


def join(outline: Outline, leaves: list[Any], make: Callable[[Outline], Any]) -> Any:
    """The inverse of `split`. `make` gives each new leaf, which is appended to `leaves`."""
    tag = outline[0]
    if tag in (ARRAY, TENSOR):
        leaves.append(make(outline))
        return leaves[-1]
    if tag == AGAIN:
        return leaves[outline[1]]
    if tag == KNOWN:
        return outline[1].value
    kind, items = outline[1], [join(child, leaves, make) for child in outline[2]]
    if tag == SEQUENCE:
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    pairs = list(zip(items[::2], items[1::2], strict=True))
    if issubclass(kind, Gradients):
        return kind(pairs)
    result = kind.__new__(kind)  # a constructor may want other arguments, or do more
    for key, item in pairs:
        if isinstance(result, dict):
            result[key] = item
        else:
            object.__setattr__(result, key, item)
    return result


def parts(outline: Outline, path: str) -> Iterator[tuple[str, Outline]]:
    """Each part of an outline, under a path such as `batch['x']`. Containers come emptied."""
    if outline[0] == SEQUENCE:
        yield path, (*outline[:2], len(outline[2]))
        for position, child in enumerate(outline[2]):
            yield from parts(child, f"{path}[{position}]")
    elif outline[0] == PAIRS:
        yield path, (*outline[:2], len(outline[2]) // 2)
        for key, child in zip(outline[2][::2], outline[2][1::2], strict=True):
            yield f"a key of {path}", key
            yield from parts(child, f"{path}[{in_words(key)}]")
    else:
        yield path, outline


def in_words(part: Outline) -> str:
    if part[0] in (ARRAY, TENSOR):
        kind = "an array" if part[0] == ARRAY else "a tensor"
        return " ".join([kind, f"{part[2]}{list(part[1])}", *part[3:]]).strip()
    if part[0] in (SEQUENCE, PAIRS):
        return f"a {part[1].__name__} of {part[2]}"
    return repr(part[1]) if part[0] == KNOWN else "a repeated tensor"
