"""Files of named arrays. Knows no modules."""

from nnkit.checkpoint.reader import Checkpoint, open
from nnkit.checkpoint.writer import write

__all__ = ["Checkpoint", "open", "write"]
