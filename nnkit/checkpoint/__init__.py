"""Files of named arrays. Knows no modules."""

from importlib import import_module
from typing import TYPE_CHECKING

from nnkit.checkpoint.reader import Checkpoint, open, read
from nnkit.checkpoint.writer import write

if TYPE_CHECKING:
    from nnkit.checkpoint.tools.average import average
    from nnkit.checkpoint.tools.convert import convert
    from nnkit.checkpoint.tools.diff import diff
    from nnkit.checkpoint.tools.inspect import inspect
    from nnkit.checkpoint.tools.quantize import quantize
    from nnkit.checkpoint.tools.verify import verify
else:

    def __getattr__(name):
        """Each tool is imported at first need."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.tools.{name}"), name)


__all__ = [
    "Checkpoint",
    "average",
    "convert",
    "diff",
    "inspect",
    "open",
    "quantize",
    "read",
    "verify",
    "write",
]
