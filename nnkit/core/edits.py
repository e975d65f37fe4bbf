"""A marker that changes whenever a module or the type of a field does.

While it stays the same, a compiled function need not look at its modules again.
"""

from nnkit.core.modes import modes
from nnkit.errors import CompileError

latest = object()


def forbid_while_tracing(what: str, remedy: str = "change it outside") -> None:
    if modes.trace is not None:
        raise CompileError(
            f"{what} cannot change inside a compiled function, because later calls run no "
            f"Python; {remedy}"
        )


def note() -> None:
    """Call after the change, so that no other thread can vouch for the state before it."""
    global latest
    latest = object()
