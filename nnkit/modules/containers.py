"""Layers that are made of other layers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count, takewhile
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from nnkit.autograd.tensor import Tensor
from nnkit.core.promotion import TensorLike, from_data, is_tensor, unify
from nnkit.errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError, StructureError
from nnkit.fields.tensors import Parameter
from nnkit.functional.arguments import require_choice
from nnkit.graph.dtypes import FLOAT64
from nnkit.modules.module import Module
from nnkit.ops.joining import concatenate
from nnkit.visitors.walk import walk

Layer: TypeAlias = Callable[..., Any]


class _Layers(Module):
    """Layers, or plain functions, named `0`, `1` and so on, or by the keys of a single dict."""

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
        setattr(self, name, _as_layer(layer))
        self._functions += () if isinstance(layer, Module) else (name,)

    if not TYPE_CHECKING:  # with it, type checkers would accept any attribute

        def __setattr__(self, name, value):
            was_layer = isinstance(vars(self).get(name), Module)
            super().__setattr__(name, value)
            if was_layer and callable(value) and not isinstance(value, Module):
                self._functions += (name,)

    def _layers(self) -> dict[str, Layer]:
        attributes = vars(self).items()
        return {
            name: x for name, x in attributes if isinstance(x, Module) or name in self._functions
        }

    def append(self, layer: Layer) -> None:
        self._set(next(str(n) for n in count(len(self)) if not hasattr(self, str(n))), layer)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._layers().values())

    def __len__(self) -> int:
        return len(self._layers())

    def __getitem__(self, position: int) -> Any:
        return getattr(self, self._name(position))

    def __setitem__(self, position: int, layer: Layer) -> None:
        self._set(self._name(position), layer)

    def _name(self, position: int) -> str:
        if not -len(self) <= position < len(self):
            raise OutOfRangeError(f"there is no layer {position} among {len(self)}")
        return list(self._layers())[position]


class Sequential(_Layers):
    """Applies layers, or plain functions, in order.

    They are named `0`, `1` and so on, or by the keys of a single dict.
    """

    def forward(self, x: Any) -> Any:
        if not is_tensor(x) and getattr(x, "dtype", None) is FLOAT64 and self._would_round():
            x = from_data(x, FLOAT64, "cpu")
        for layer in self:
            x = layer(x)
        return x

    def _would_round(self) -> bool:
        """Whether layers with no weights would make float32 of an array, before float64 weights."""
        with suppress(StructureError):  # a layer with no weights runs even if no visitor accepts it
            for position, layer in enumerate(takewhile(lambda x: isinstance(x, Module), self)):
                for _, weight in walk(layer, of=Parameter):
                    return position > 0 and weight.dtype == FLOAT64
        return False

    def __getitem__(self, position: int | slice) -> Any:
        """A layer; or, for a slice, a `Sequential` of the same layers under the same names."""
        if isinstance(position, slice):
            return Sequential(dict(list(self._layers().items())[position]))
        return super().__getitem__(position)


class Parallel(_Layers):
    """Gives one input to each branch. They are named as in `Sequential`.

    The results come as a tuple, unless `merge` is to `"sum"` them, which needs equal shapes, or to
    `"concatenate"` them along `axis`.
    """

    def __init__(
        self,
        *branches: Layer | Mapping[str, Layer],
        merge: Literal["sum", "concatenate"] | None = None,
        axis: int = 1,
    ) -> None:
        require_choice("merge", merge, [None, "sum", "concatenate"])
        self.merge, self.axis = merge, axis
        super().__init__(*branches)
        if not len(self):
            raise ArgumentError("expected at least one branch, got none")

    def forward(self, x: Any) -> Any:
        results = tuple(branch(x) for branch in self)
        if self.merge == "concatenate":
            return concatenate(results, self.axis)
        return _total(results) if self.merge == "sum" else results


class Residual(Module):
    """`x + body(x)`, or `shortcut(x) + body(x)`. The two must have one shape."""

    def __init__(self, body: Layer, shortcut: Layer | None = None) -> None:
        self.body = _as_layer(body)
        self.shortcut = None if shortcut is None else _as_layer(shortcut)

    def forward(self, x: TensorLike, *args: Any, **kwargs: Any) -> Tensor:
        """Further arguments go to the body."""
        skipped = x if self.shortcut is None else self.shortcut(x)
        return _total([skipped, self.body(x, *args, **kwargs)])


def _as_layer(layer: object) -> Layer:
    if not callable(layer) or isinstance(layer, type):
        raise DTypeError(
            f"expected layers, as in Sequential(nn.Linear(4, 4), nn.ReLU()); got {layer!r}"
        )
    return layer


def _total(results: Sequence[TensorLike]) -> Tensor:
    first, *others = unify(*results)
    for other in others:
        if other.shape != first.shape:
            raise ShapeError(
                f"expected branches that give one shape, got {first.shape} and {other.shape}; "
                "add a layer that projects one to the other"
            )
    return sum(others, first)
