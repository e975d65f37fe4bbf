"""Which objects this thread is in the middle of constructing.

Whatever a constructor gives to a field, its own or a submodule's, is what `reset` restores.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Construction(threading.local):
    def __init__(self) -> None:
        self.ids: set[int] = set()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """A scope whose assignments are no constructor's, such as those of a forward pass."""
        unfinished, self.ids = self.ids, set()
        try:
            yield
        finally:
            self.ids = unfinished


construction = _Construction()
