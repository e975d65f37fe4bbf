"""Starts the `nnkit` command without importing the tensors and layers, which it does not use.

They take as long to import as NumPy, and no module inside the package can get around them.
"""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec


def main() -> int:
    spec = find_spec("nnkit")
    if spec is not None and (loader := spec.loader) is not None and "nnkit" not in sys.modules:
        package = sys.modules["nnkit"] = module_from_spec(spec)

        def finish_importing(name: str) -> object:
            del vars(package)["__getattr__"]
            loader.exec_module(package)
            return getattr(package, name)

        vars(package)["__getattr__"] = finish_importing
    exit_code: int = import_module("nnkit.cli.main").main()
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
