"""Makes a mistake, and pastes the advice from its error."""

import ast
import re
from textwrap import dedent

import pytest

import nnkit as nn


def run(code, scope):
    """Runs statements in `scope`, and gives the value of the last if that is an expression."""
    body = ast.parse(dedent(code)).body
    last = body.pop().value if isinstance(body[-1], ast.Expr) else ast.Constant(None)
    exec(compile(ast.Module(body, []), "<pasted>", "exec"), scope)
    return eval(ast.unparse(last), scope)


def message_of(mistake, scope):
    with pytest.raises((nn.Error, AttributeError, TypeError)) as caught:
        run(mistake, scope)
    return "\n".join([str(caught.value), *getattr(caught.value, "__notes__", ())])


def pasted(repair, message):
    """`repair` as code. What it has in backticks must be the message's own words, and `$` stands
    for the code that follows the message's first "write"."""
    quotes = re.findall("`(.*?)`", repair)
    assert quotes or "$" in repair, "this repair takes nothing from the message"
    for quote in quotes:
        assert quote in message
    repair = repair.replace("`", "")
    return repair.replace("$", _first_code(message)) if "$" in repair else repair


def _first_code(message):
    """Up to the first comma or semicolon that is outside brackets."""
    text = re.search("write (?:the string )?(.*)", message)[1]
    heads = (text[: end.start()] for end in re.finditer("[,;] |$", text))
    return next(x for x in heads if sum(map(x.count, "([")) == sum(map(x.count, ")]")))
