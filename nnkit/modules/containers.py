"""Layers that are made of other layers."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from nnkit.errors import ArgumentError, DTypeError, OutOfRangeError
from nnkit.modules.module import Module

Layer: TypeAlias = Callable[..., Any]


class Sequential(Module):
    """Applies layers, or plain functions, in order.

    They are named `0`, `1` and so on, or by the keys of a single dict.
    """

    def __init__(self, *layers: Layer | Mapping[str, Layer]) -> None:
        first = layers[0] if len(layers) == 1 else None
        for name, layer in first.items() if isinstance(first, Mapping) else enumerate(layers):
            self._add(str(name), layer)

    def _add(self, name: str, layer: object) -> None:
        if not callable(layer) or isinstance(layer, type):
            raise DTypeError(
                f"expected layers, as in Sequential(nn.Linear(4, 4), nn.ReLU()); got {layer!r}"
            )
        if hasattr(self, name):
            raise ArgumentError(f"a layer cannot be called {name!r}: that name is taken")
        setattr(self, name, layer)

    def _layers(self) -> dict[str, Layer]:
        return {name: value for name, value in vars(self).items() if callable(value)}

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x

    def append(self, layer: Layer) -> None:
        self._add(str(len(self)), layer)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._layers().values())

    def __len__(self) -> int:
        return len(self._layers())

    def __getitem__(self, position: int | slice) -> Any:
        """A layer; or, for a slice, a `Sequential` of the same layers under the same names."""
        if isinstance(position, slice):
            return Sequential(dict(list(self._layers().items())[position]))
        return getattr(self, self._name(position))

    def __setitem__(self, position: int, layer: Layer) -> None:
        Sequential(layer)  # refuses what is no layer
        setattr(self, self._name(position), layer)

    def _name(self, position: int) -> str:
        if not -len(self) <= position < len(self):
            raise OutOfRangeError(f"there is no layer {position} among {len(self)}")
        return list(self._layers())[position]
