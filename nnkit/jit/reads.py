"""Finds, in a function's bytecode, the outside values that it reads."""

import dis
from collections.abc import Callable, Iterator
from functools import lru_cache
from operator import attrgetter, itemgetter, methodcaller
from types import CodeType
from typing import Any, Literal, NamedTuple


class Access(NamedTuple):
    """One link of a chain, such as `.alpha` or `["alpha"]`."""

    spelling: str  # with {} for what comes before
    get: Callable[[Any], Any]


class Read(NamedTuple):
    """A name, and the attributes and constant items that are then taken from it."""

    name: str
    scope: Literal["global", "local", "import"]
    chain: tuple[Access, ...] = ()


def attribute(name: str) -> Access:
    return Access(f"{{}}.{name}", attrgetter(name))


_LENGTH = Access("len({})", len)
_IGNORED = ("EXTENDED_ARG", "PRECALL")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


@lru_cache(maxsize=1024)
def reads_of(code: CodeType) -> tuple[list[Read], set[str]]:
    """The reads of `code` and of the functions inside it, and every attribute name they mention."""
    instructions = [x for x in dis.get_instructions(code) if x.opname not in _IGNORED]
    padded = instructions + instructions[-1:] * 4  # so that looking ahead needs no bounds
    reads = [read for at in range(len(instructions)) for read in _reads_at(padded, at)]
    mentioned = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_reads, inner_names = reads_of(constant)
            reads += [
                x for x in inner_reads if x.scope != "local" or x.name in constant.co_freevars
            ]
            mentioned |= inner_names
    return reads, mentioned


def _reads_at(code: list[dis.Instruction], at: int) -> Iterator[Read]:
    opname, names = code[at].opname, code[at].argval
    if opname == "IMPORT_NAME":
        yield Read(names, "import")
    is_global = opname in ("LOAD_GLOBAL", "LOAD_NAME")
    if not (is_global or opname == "LOAD_DEREF" or "LOAD_FAST" in opname):
        return
    *others, name = names if isinstance(names, tuple) else (names,)  # newer Pythons pair them up
    yield from (Read(other, "local") for other in others)

    chain, after = [], at + 1
    while link := _link(code[after : after + 4]):
        chain.append(link[0])
        after += link[1]
    is_super = code[after].opname == "LOAD_SUPER_ATTR" and code[at - 1].argval == "__class__"
    if is_super or _only_writes(name, code[after : after + 3]):
        return
    if code[at - 1].argval == "len" and code[after].opname == "CALL":
        chain.append(_LENGTH)  # len(data) must not cost a look at all of the data
    yield Read(name, "global" if is_global else "local", tuple(chain))


def _link(code: list[dis.Instruction]) -> tuple[Access, int] | None:
    """The access that these instructions start with, and how many of them it takes."""
    first = code[0]
    if first.opname in _CONSTANTS and (
        code[1].opname == "BINARY_SUBSCR" or code[1].argrepr == "[]"
    ):
        return Access(f"{{}}[{first.argval!r}]", itemgetter(first.argval)), 2
    if first.opname not in _ATTRIBUTES:
        return None
    for count in (1, 2) if first.argval == "get" else ():
        given, call = code[1 : 1 + count], code[1 + count]
        if all(x.opname in _CONSTANTS for x in given) and (call.opname, call.arg) == (
            "CALL",
            count,
        ):
            getter = methodcaller("get", *(x.argval for x in given))
            return Access(f"{{}}.get({given[0].argval!r})", getter), 2 + count
    return attribute(first.argval), 1


def _only_writes(name: str, code: list[dis.Instruction]) -> bool:
    """Whether what was loaded is just updated, as a counter is: `n += 1`, `x.n += 1`, `x.n = 1`."""
    first, second, third = code
    if first.opname == "STORE_ATTR" or (first.opname == "COPY" and second.opname in _ATTRIBUTES):
        return True
    if first.opname not in _CONSTANTS:
        return False
    stores_name = third.opname in ("STORE_GLOBAL", "STORE_DEREF") and third.argval == name
    stores_item = second.opname == "STORE_SUBSCR" or second.opname == third.opname == "COPY"
    return stores_item or (second.opname == "BINARY_OP" and stores_name)
