"""Files of named arrays. Knows no modules."""

import lazy_loader

from nnkit.interrupts import uninterrupted

_find, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = uninterrupted()(_find)
