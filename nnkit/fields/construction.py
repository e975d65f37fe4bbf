"""Which objects this thread is in the middle of constructing.

Whatever a constructor gives to a field, its own or a submodule's, is what `reset` restores.
"""

import threading


class _Construction(threading.local):
    def __init__(self) -> None:
        self.ids: set[int] = set()


construction = _Construction()
