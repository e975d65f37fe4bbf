"""Finds, in the bytecode that a function ran, the outside values that it read.

Patterns only ever narrow a read. Where none matches, the whole value counts as read.
"""

import dis
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import takewhile
from types import CodeType
from typing import Any, Literal, NamedTuple


@dataclass(frozen=True)
class Access:
    """One link of a chain, such as `.alpha` or `["alpha"]`."""

    kind: Literal["attribute", "item", "get", "length", "any item"]
    key: Any = None

    def __call__(self, value: Any) -> Any:
        if self.kind == "attribute":
            return getattr(value, self.key)
        if self.kind == "get":
            return value.get(*self.key)
        return len(value) if self.kind == "length" else value[self.key]

    def spelled(self, owner: str) -> str:
        if self.kind == "attribute":
            return f"{owner}.{self.key}"
        if self.kind == "get":
            return f"{owner}.get({self.key[0]!r})"
        return f"len({owner})" if self.kind == "length" else f"{owner}[{self.key!r}]"


attribute = partial(Access, "attribute")
CONTENTS, LENGTH = attribute("cell_contents"), Access("length")


class Read(NamedTuple):
    """A name, and the attributes and items that are then taken from it.

    The scope `"attribute"` is that of any object. If `only_writes`, the value at the end of the
    chain is assigned to or counted up, and goes nowhere else. `goes_to` is the local variable that
    it is stored in, or the offset of the call that it is passed to.
    """

    scope: Literal["global", "local", "attribute", "import"]
    name: str
    line: int
    chain: tuple[Access, ...] = ()
    only_writes: bool = False
    goes_to: str | int | None = None
    named_by: str = ""  # the local variable that holds a computed name


ANY_NAME = "*"  # a name that is computed, or the part of one after a constant prefix
_REFLECTIVE = frozenset(
    """
    __dict__ __getattribute__ asdict astuple attrgetter dir getattr getattr_static getmembers
    hasattr locals methodcaller vars
    """.split()
)
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LOCALS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_VARIABLES = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK")


@lru_cache(maxsize=1024)
def reads_of(code: CodeType, identity: int) -> list[tuple[set[int], Read]]:
    """Each with the offsets of its instruction. Code objects that are equal may differ in lines."""
    instructions: list[dis.Instruction] = []
    offsets: list[set[int]] = [set()]  # a trace hook may report an instruction at its prefix
    for instruction in dis.get_instructions(code):
        offsets[-1].add(instruction.offset)
        if instruction.opname not in ("EXTENDED_ARG", "PRECALL", "KW_NAMES"):
            instructions.append(instruction)
            offsets.append(set())
    padded = instructions + instructions[-1:] * 4  # so that looking ahead needs no bounds
    return [
        (offsets[at], read)
        for at, instruction in enumerate(instructions)
        for read in _reads_at(padded, at, getattr(instruction.positions, "lineno", 0) or 0)
    ]


def _reads_at(code: list[dis.Instruction], at: int, line: int) -> Iterator[Read]:
    opname, names = code[at].opname, code[at].argval
    scope: Literal["global", "local", "attribute"]
    if opname == "IMPORT_NAME":
        level, taken = code[at - 2].argval, code[at - 1].argval
        for name in taken or ():
            yield Read("import", "." * level + names, line, (attribute(name),))
        if not taken:  # `import a.b` gives `a`
            yield Read("import", names.partition(".")[0], line)
        return
    if opname == "MATCH_CLASS":  # its argument counts the positional patterns
        for name in [ANY_NAME] if names else code[at - 1].argval:
            yield Read("attribute", name, line)
        return
    if opname in _ATTRIBUTES or opname in _GLOBALS:
        scope = "attribute" if opname in _ATTRIBUTES else "global"
        if names in _REFLECTIVE:
            yield _reflection(code, at, line)
    elif opname in _LOCALS or "LOAD_FAST" in opname:
        scope = "local"
    else:
        return
    *others, name = names if isinstance(names, tuple) else (names,)  # newer Pythons pair them up
    if opname.startswith("LOAD"):
        for other in others:
            yield Read(scope, other, line, *_rest_of_chain(code, at + 1, other, above=1))
    if code[at + 1].opname == "LOAD_SUPER_ATTR" and code[at - 1].argval == "__class__":
        return  # `super().name`, whose method is seen to run on this object
    chain, only_writes, goes_to = _rest_of_chain(code, at + 1, name)
    is_measured = (code[at - 1].opname, code[at - 1].argval) == ("LOAD_GLOBAL", "len")
    if is_measured and _is_call(code[_end_of_chain(code, at + 1)], 1):
        chain += (LENGTH,)  # len(data) must not cost a look at all of the data
    is_counted_up = scope == "attribute" and code[at - 1].opname == "COPY" and code[at - 1].arg == 1
    only_writes |= is_counted_up and _is_updated(code, at)
    yield Read(scope, name, line, chain, only_writes, goes_to)


def _reflection(code: list[dis.Instruction], at: int, line: int) -> Read:
    """A lookup by a string. One in a global, as in `getattr(F, name)`, has that for its chain."""
    is_lookup, owner = code[at].argval in ("getattr", "hasattr"), code[at + 1]
    if not is_lookup or owner.opname not in _VARIABLES:  # newer Pythons load `x, name` as a pair
        is_pair = is_lookup and owner.opname.count("LOAD_FAST") == 2 and _is_call(code[at + 2], 2)
        return Read("attribute", ANY_NAME, line, named_by=owner.argval[1] if is_pair else "")
    end = _end_of_chain(code, at + 2)
    name, second, third = code[end : end + 3]
    has_default = second.opname in (*_CONSTANTS, *_VARIABLES) and _is_call(third, 3)
    if (is_whole := _is_call(second, 2) or has_default) and name.opname == "LOAD_CONST":
        return Read("attribute", name.argval, line)
    user = _user_of(code, end + 1, 0) or 0
    is_formatted = code[user].opname == "BUILD_STRING" and _is_call(code[user + 1], 2)
    prefix = name.argval if name.opname == "LOAD_CONST" and is_formatted else ""  # f"layer{n}"
    variable = name.argval if is_whole and name.opname in _VARIABLES[2:] else ""
    chain = (Access("item", owner.argval),) * (owner.opname == "LOAD_GLOBAL" and end == at + 2)
    return Read("attribute", prefix + ANY_NAME, line, chain, named_by=variable)


def _is_call(instruction: dis.Instruction, arguments: int) -> bool:
    return (instruction.opname, instruction.arg) == ("CALL", arguments)


def _links(code: list[dis.Instruction], at: int) -> Iterator[tuple[Access, int]]:
    """Each constant access from `at` on, and where it ends."""
    while True:
        first = code[at]
        if first.opname in _CONSTANTS and _is_subscript(code[at + 1]):
            access, at = Access("item", first.argval), at + 2
        elif first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            given = list(takewhile(lambda x: x.opname in _CONSTANTS, code[at + 1 : at + 3]))
            if first.argval == "get" and given and _is_call(code[at + 1 + len(given)], len(given)):
                access, at = (
                    Access("get", (*[x.argval for x in given], None)[:2]),
                    at + 2 + len(given),
                )
            else:
                access, at = attribute(first.argval), at + 1
        else:
            return
        yield access, at


def _end_of_chain(code: list[dis.Instruction], at: int) -> int:
    return max((end for _, end in _links(code, at)), default=at)


def _rest_of_chain(
    code: list[dis.Instruction], at: int, name: str, above: int = 0
) -> tuple[tuple[Access, ...], bool, str | int | None]:
    """What becomes of a value that has `above` others over it on the stack at `at`."""
    chain = () if above else tuple(access for access, _ in _links(code, at))
    end = at if above else _end_of_chain(code, at)
    if chain[-1:] == (attribute("setdefault"),):
        user = _user_of(code, end, _stack_effect(code[end - 1]))
        if user is not None and code[user].opname == "CALL" and code[user + 1].argval == "append":
            return (*chain[:-1], Access("any item"), attribute("append")), False, None
        return chain, False, None
    if not above and code[end].opname.endswith(("IF_NONE", "IF_NOT_NONE")):
        return chain, False, "<tested>"  # as if stored in a variable that nothing reads
    user = _user_of(code, end, above)
    if user is None:
        return chain, False, None
    first, second = code[user : user + 2]
    if first.opname in ("CALL", "CALL_KW"):
        return chain, False, first.offset
    if first.opname.startswith("STORE_FAST") and user == end and not above:
        return chain, False, first.argval[0] if isinstance(first.argval, tuple) else first.argval
    if _is_subscript(first) and second.opname in _ATTRIBUTES:
        return (*chain, Access("any item"), attribute(second.argval)), False, None
    if user == end and not above:  # `x.n = 1`, `x.n += 1`
        is_update = (first.opname, first.arg) == ("COPY", 1) and _is_updated(code, user + 1)
        return chain, first.opname == "STORE_ATTR" or is_update, None
    if first.opname == "BINARY_OP":  # `n += 1`
        is_stored = second.opname in ("STORE_GLOBAL", "STORE_DEREF") and second.argval == name
        return chain, is_stored and not chain and first.argrepr.endswith("="), None
    is_update = (first.opname, first.arg) == (second.opname, second.arg) == ("COPY", 2)
    return chain, first.opname == "STORE_SUBSCR" or is_update, None  # `x[key] = 1`, `x[key] += 1`


def _is_updated(code: list[dis.Instruction], at: int) -> bool:
    """Whether the attribute that is loaded at `at` is the left side of `x.n += ...`."""
    user = _user_of(code, at + 1, 0) if code[at].opname == "LOAD_ATTR" else None
    names = [] if user is None else [x.opname for x in code[user : user + 3]]
    return names == ["BINARY_OP", "SWAP", "STORE_ATTR"]


def _user_of(code: list[dis.Instruction], at: int, above: int) -> int | None:
    """The first instruction to touch a value with `above` others over it. A jump gives None."""
    for position, instruction in enumerate(code[at:], at):
        if instruction.opcode in (*dis.hasjrel, *dis.hasjabs):
            return None
        if above == 0 and not instruction.opname.startswith((*_CONSTANTS, *_VARIABLES)):
            return position
        if instruction.opname in ("COPY", "SWAP") and (instruction.arg or 0) > above:
            return position
        above += _stack_effect(instruction)
        if above <= 0:
            return position
    return None


def _stack_effect(instruction: dis.Instruction) -> int:
    if instruction.opname == "CALL":  # Python 3.11 counts most of it to PRECALL
        return -1 - (instruction.arg or 0)
    return dis.stack_effect(instruction.opcode, instruction.arg)


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"
