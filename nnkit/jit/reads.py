"""Finds, in a function's bytecode, the outside values that it reads."""

import dis
from collections.abc import Callable, Iterator
from functools import lru_cache
from operator import attrgetter, itemgetter
from types import CodeType
from typing import Any, NamedTuple


class Access(NamedTuple):
    """One link of a chain, such as `.alpha` or `["alpha"]`."""

    spelling: str  # with {} for what comes before
    get: Callable[[Any], Any]


class Read(NamedTuple):
    """A name, and the attributes and constant items that are then taken from it."""

    name: str
    is_global: bool
    chain: tuple[Access, ...]


_LENGTH = Access("len({})", len)


@lru_cache(maxsize=1024)
def reads_of(code: CodeType) -> tuple[list[Read], set[str]]:
    """The reads of `code` and of the functions inside it, and every attribute name they mention."""
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    reads = [read for at in range(len(instructions)) for read in _reads_at(instructions, at)]
    mentioned = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_reads, inner_names = reads_of(constant)
            reads += [x for x in inner_reads if x.is_global or x.name in constant.co_freevars]
            mentioned |= inner_names
        elif isinstance(constant, str):  # for getattr(model, "encode")
            mentioned.add(constant)
    return reads, mentioned


def _reads_at(instructions: list[dis.Instruction], at: int) -> Iterator[Read]:
    opname, names = instructions[at].opname, instructions[at].argval
    is_global = opname in ("LOAD_GLOBAL", "LOAD_NAME")
    if not (is_global or opname == "LOAD_DEREF" or "LOAD_FAST" in opname):
        return
    *others, name = names if isinstance(names, tuple) else (names,)  # newer Pythons pair them up
    yield from (Read(other, False, ()) for other in others)

    chain, after = [], at + 1
    while True:
        first, second = (instructions[min(n, len(instructions) - 1)] for n in (after, after + 1))
        if first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(Access(f"{{}}.{first.argval}", attrgetter(first.argval)))
            after += 1
        elif first.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and _is_subscript(second):
            chain.append(Access(f"{{}}[{first.argval!r}]", itemgetter(first.argval)))
            after += 2
        else:
            break
    before = instructions[at - 1]
    if (before.opname, before.argval) == ("LOAD_GLOBAL", "len") and "CALL" in first.opname:
        chain.append(_LENGTH)  # len(data) must not cost a look at all of the data
    yield Read(name, is_global, tuple(chain))


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"
