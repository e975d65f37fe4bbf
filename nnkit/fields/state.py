"""`State`: a few named scalars to save beside a model."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from nnkit.checkpoint.manifest import ScalarValue
from nnkit.errors import StructureError
from nnkit.fields.scalars import Scalar
from nnkit.fields.stateful import Stateful


class State(Stateful):
    """Each keyword declares a scalar of its value's type, as in `State(epoch=0, best=0.0)`."""

    def __init__(self, **values: ScalarValue) -> None:
        for name, value in values.items():
            plain = value.item() if isinstance(value, np.generic) else value
            vars(self)[name] = Scalar(type(plain), plain).default  # type: ignore[type-var]

    def _scalars(self) -> Mapping[str, Scalar[Any]]:
        return {name: Scalar(type(value)) for name, value in vars(self).items()}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            value = self._scalars()[name].admit(value, f"State.{name}")
        elif name not in Stateful.__slots__:
            raise StructureError(f"this State has no {name!r}; declare it: State({name}=...)")
        super().__setattr__(name, value)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __repr__(self) -> str:
        return f"State({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"
