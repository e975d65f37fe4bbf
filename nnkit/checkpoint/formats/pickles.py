"""Reads a pickle as plain data. It imports nothing and calls nothing that the file names.

`pickle.Unpickler` is not used even with an allow-list: a few bytes can make it allocate gigabytes,
overflow the C stack, or set attributes on whatever the list allows.
"""

import pickletools
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

MOST_STEPS = 2_000_000  # a tensor takes about 32
LONGEST_NAME = 4096

_LITERALS = frozenset(
    "BININT BININT1 BININT2 LONG1 BINFLOAT BINUNICODE SHORT_BINUNICODE BINSTRING SHORT_BINSTRING "
    "BINBYTES SHORT_BINBYTES NONE".split()
)
_CONSTANTS = {"NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLE_LENGTHS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class ForbiddenError(Exception):
    """The pickle names something that is not on the list."""


def load(stream: Any, allowed: Mapping[str, object], persistent: Callable[[Any], object]) -> Any:
    """Reads one pickle. `allowed` maps dotted names to the values that stand for them.

    Raises `ForbiddenError` with any other name, and a built-in error if the pickle is malformed.
    """
    stack: list[Any] = []
    suspended: list[list[Any]] = []  # the stacks below each mark
    memo: dict[int, Any] = {}

    def named(module: object, name: object) -> object:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise TypeError("a name must be a string")
        if f"{module}.{name}" not in allowed:
            raise ForbiddenError(f"{module}.{name}")
        return allowed[f"{module}.{name}"]

    for opcode, argument, _ in islice(pickletools.genops(stream), MOST_STEPS):
        step, value = opcode.name, argument
        if step in _LITERALS:
            stack.append(value)
        elif step in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if value is None else value] = stack[-1]
        elif step in ("BINGET", "LONG_BINGET") and value is not None:
            stack.append(memo[value])
        elif step == "MARK":
            suspended.append(stack)
            stack = []
        elif step in _CONSTANTS:
            stack.append(_CONSTANTS[step])
        elif step in _TUPLE_LENGTHS:
            stack.append(tuple([stack.pop() for _ in range(_TUPLE_LENGTHS[step])][::-1]))
        elif step in ("TUPLE", "APPENDS", "SETITEMS"):
            items, stack = stack, suspended.pop()
            if step == "TUPLE":
                stack.append(tuple(items))
            else:
                (list.extend if step == "APPENDS" else set_items)(stack[-1], items)
        elif step in ("EMPTY_DICT", "EMPTY_LIST"):
            stack.append({} if step == "EMPTY_DICT" else [])
        elif step == "APPEND":
            list.append(stack[-2], stack.pop())
        elif step == "SETITEM":
            set_items(stack[-3], [stack.pop(-2), stack.pop()])
        elif step == "GLOBAL":
            stack.append(named(*str(value).split(" ", 1)))
        elif step == "STACK_GLOBAL":
            stack.append(named(stack.pop(-2), stack.pop()))
        elif step == "REDUCE":  # only what `allowed` gives can be called
            function, arguments = stack.pop(-2), stack.pop()
            if type(arguments) is not tuple or len(arguments) > 8:
                raise TypeError("a call has malformed arguments")
            stack.append(function(*arguments))
        elif step == "BINPERSID":
            stack.append(persistent(stack.pop()))
        elif step == "BUILD" and type(stack[-2]) is dict:
            stack.pop()  # a state dict's attributes, which hold only its layers' versions
        elif step == "STOP":
            return stack.pop()
        elif step == "INST":
            raise ForbiddenError(str(value).replace(" ", "."))
        elif step not in ("PROTO", "FRAME"):
            raise ForbiddenError(f"the instruction {step}")
    raise ValueError(f"its pickle is over the limit of {MOST_STEPS:,} instructions")


def is_name(value: object) -> bool:
    return type(value) is str and len(value) <= LONGEST_NAME


def set_items(mapping: dict[Any, Any], items: list[Any]) -> None:
    """`items` are keys and values in turn. Keys are short, since hashing others may never end."""
    for key, value in zip(items[::2], items[1::2], strict=True):
        if not (key is None or is_name(key) or (type(key) in (int, bool) and abs(key) < 2**64)):
            raise TypeError(f"a dict has a key of type {type(key).__name__}, or too long a one")
        dict.__setitem__(mapping, key, value)
