"""Tells the user's own code, which guards follow, from libraries, which they trust."""

import sys
import sysconfig
from functools import cache
from types import FunctionType, ModuleType


class Ownership:
    def __init__(self) -> None:
        self._adopted: set[str] = set()

    def adopt(self, thing: object) -> None:
        """Treats the package of `thing` as the user's own, even if it is installed."""
        self._adopted.add(_package_of(thing))

    def __contains__(self, thing: object) -> bool:
        package = _package_of(thing)
        if package == "nnkit" or package in sys.stdlib_module_names:
            return False
        return package in self._adopted or not _is_installed(package)


def _package_of(thing: object) -> str:
    if isinstance(thing, FunctionType):  # `wraps` changes `__module__`, but not this
        name = thing.__globals__.get("__name__")
    else:
        name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", "")
    return (name or "").partition(".")[0]


@cache
def _is_installed(package: str) -> bool:
    origin = getattr(sys.modules.get(package), "__file__", None) or ""
    folders = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")
    return package != "__main__" and origin.startswith(folders)
