"""Answers PyTorch's spellings with nnkit's, from the tables in `spellings`.

Correct code runs none of this. Type checkers see none of it, so they still report each mistake.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from traceback import walk_tb
from typing import Any, NoReturn, TypeVar

from nnkit.errors import DTypeError
from nnkit.errors.spellings import DIFFERENCES, KEYWORDS, Table

C = TypeVar("C", bound=type)
F = TypeVar("F", bound=Callable[..., Any])


def refuse_name(owner: str, table: Table, name: str) -> NoReturn:
    """For the `__getattr__` of a Python module."""
    message = f"{owner} has no attribute {name!r}"
    if name not in table:
        raise AttributeError(message)
    raise AttributeError(f"{message}; {table[name]}", name=name)  # named, it gets no "Did you mean"


class Absent:
    """A name that a class lacks. An instance or a subclass may still use it for its own ends."""

    def __init__(self, name: str, table: Table) -> None:
        self.name, self.table = name, table

    def __get__(self, instance: object, owner: type) -> NoReturn:
        refuse_name(owner.__name__, self.table, self.name)


class _Reserved(Absent):
    def __set__(self, instance: object, value: object) -> NoReturn:
        self.__get__(instance, type(instance))


def lacking(table: Table, reserved: bool = False) -> Callable[[C], C]:
    """Makes a class answer the names in `table`, and refuse assignment to them if `reserved`.

    A `__getattr__` would be shorter, but it slows every lookup that succeeds.
    """

    def decorate(cls: C) -> C:
        for name in table:
            assert name not in vars(cls), f"{cls.__name__}.{name} exists, and needs no hint"
            type.__setattr__(cls, name, (_Reserved if reserved else Absent)(name, table))
        type.__setattr__(cls, "__dir__", _present)
        return cls

    return decorate


def _present(instance: object) -> list[str]:
    classes = reversed(type(instance).__mro__)
    members = {name: value for cls in classes for name, value in vars(cls).items()}
    members |= getattr(instance, "__dict__", {})
    return [name for name, value in members.items() if not isinstance(value, Absent)]


def checks_omission(function: F) -> F:
    """Passes None for its last required argument if that is left out, for it to explain."""
    function.__defaults__ = (None, *(function.__defaults__ or ()))
    return function


def _respelling(function: str, keyword: str) -> str:
    advice = KEYWORDS.get(f"{function}.{keyword}", KEYWORDS[keyword])
    return f"{advice}; {DIFFERENCES[function]}" if function in DIFFERENCES else advice


def refuse_keywords(function: str, unknown: Iterable[str]) -> NoReturn:
    """For a function that ends in `**unknown: Never`."""
    reasons = [f"{x}=; {_respelling(function, x)}" if x in KEYWORDS else f"{x}=" for x in unknown]
    raise DTypeError(f"{function}() takes no {', and no '.join(reasons)}")


def explain(error: TypeError) -> None:
    """Adds a note to Python's own complaint about a call, if a PyTorch spelling caused it."""
    call = re.search(r"(\w*)\(\) got an unexpected keyword argument '(\w+)'", str(error))
    *_, (frame, _) = walk_tb(error.__traceback__)
    if call and call[2] in KEYWORDS:
        note = f"For PyTorch's {call[2]}=: {_respelling(call[1], call[2])}"
    elif str(error) == "'int' object is not callable" and "size" in frame.f_code.co_names:
        note = "t.size is the number of elements; for PyTorch's t.size(0), write t.shape[0]"
    else:
        return
    if note not in getattr(error, "__notes__", ()):
        error.add_note(note)


@contextmanager
def explained() -> Iterator[None]:
    """`explain` as a scope, for calls that can spare a microsecond."""
    try:
        yield
    except TypeError as error:
        explain(error)
        raise
