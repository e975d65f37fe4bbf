"""Builds small Python functions, for the paths where a loop would cost more than the work."""

from collections.abc import Callable, Iterable
from typing import Any


class FunctionBuilder:
    """Objects enter the code under generated names, so no text of the user's becomes code."""

    def __init__(self) -> None:
        self._namespace: dict[str, Any] = {"__name__": __name__}

    def name(self, value: object) -> str:
        name = f"object{id(value)}"
        self._namespace[name] = value
        return name

    def function(self, parameters: str, body: Iterable[str]) -> Callable[..., Any]:
        lines = "".join(f"    {line}\n" for line in body)
        code = compile(f"def entry({parameters}):\n{lines}", "<nnkit>", "exec")
        exec(code, self._namespace)
        function: Callable[..., Any] = self._namespace.pop("entry")
        return function

    def factory(self, constants: str, parameters: str, body: Iterable[str]) -> Callable[..., Any]:
        """Makes such a function for each set of values of the `constants`, and compiles once."""
        inner = [f"def entry({parameters}):", *(f"    {line}" for line in body), "return entry"]
        return self.function(constants, inner)
