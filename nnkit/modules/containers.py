"""Layers that are made of other layers."""

from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import Any, TypeAlias

from nnkit.errors import ArgumentError, DTypeError, OutOfRangeError
from nnkit.modules.module import Module

Layer: TypeAlias = Callable[..., Any]


class Sequential(Module):
    """Applies layers, or plain functions, in order.

    They are named `0`, `1` and so on, or by the keys of a single dict.
    """

    _functions: tuple[str, ...] = ()  # the names of the layers that are no modules

    def __init__(self, *layers: Layer | Mapping[str, Layer]) -> None:
        first = layers[0] if len(layers) == 1 else None
        for name, layer in first.items() if isinstance(first, Mapping) else enumerate(layers):
            self._add(str(name), layer)

    def _add(self, name: str, layer: object) -> None:
        if hasattr(self, name):
            raise ArgumentError(f"a layer cannot be called {name!r}: that name is taken")
        self._set(name, layer)

    def _set(self, name: str, layer: object) -> None:
        if not callable(layer) or isinstance(layer, type):
            raise DTypeError(
                f"expected layers, as in Sequential(nn.Linear(4, 4), nn.ReLU()); got {layer!r}"
            )
        setattr(self, name, layer)
        self._functions += () if isinstance(layer, Module) else (name,)

    def _layers(self) -> dict[str, Layer]:
        attributes = vars(self).items()
        return {
            name: x for name, x in attributes if isinstance(x, Module) or name in self._functions
        }

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x

    def append(self, layer: Layer) -> None:
        self._set(next(str(n) for n in count(len(self)) if not hasattr(self, str(n))), layer)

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
        self._set(self._name(position), layer)

    def _name(self, position: int) -> str:
        if not -len(self) <= position < len(self):
            raise OutOfRangeError(f"there is no layer {position} among {len(self)}")
        return list(self._layers())[position]
