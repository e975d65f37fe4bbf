"""Recurrent cells: one step of `RNN`, `LSTM` or `GRU`."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from nnkit.autograd.tensor import Tensor
from nnkit.core.promotion import TensorLike, as_tensor
from nnkit.errors import DTypeError, ShapeError
from nnkit.fields import init
from nnkit.fields.tensors import Parameter
from nnkit.functional import linear
from nnkit.functional.arguments import require_choice, require_counts
from nnkit.functional.recurrence import CELLS
from nnkit.graph.primitives import Shape
from nnkit.modules.module import Module
from nnkit.ops.creation import zeros

Nonlinearity = Literal["tanh", "relu"]
Pair = tuple[TensorLike, TensorLike]


class Kind(NamedTuple):
    """A cell's formula, and how many gates and state tensors it has."""

    step: Callable[..., tuple[Tensor, ...]]
    gates: int
    states: int

    def weights(self, inputs: int, outputs: int, hidden: int, bias: bool) -> dict[str, Any]:
        rows, reset = self.gates * hidden, init.fan_in_uniform(hidden)
        return {
            "weight_ih": Parameter((rows, inputs), reset),
            "weight_hh": Parameter((rows, outputs), reset),
            "bias_ih": Parameter((rows,), reset) if bias else None,
            "bias_hh": Parameter((rows,), reset) if bias else None,
        }

    def state(self, hx: Any, shapes: Sequence[Shape], x: Tensor) -> list[Tensor]:
        """The tensors of `hx`, which must have these shapes, or zeros."""
        if hx is None:
            return [zeros(shape, x.dtype, x.device) for shape in shapes[: self.states]]
        if self.states == 2 and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise DTypeError(f"expected the state as a pair (h, c), got {type(hx).__name__}")
        state = [as_tensor(part, like=x) for part in (hx if self.states == 2 else [hx])]
        for part, shape in zip(state, shapes, strict=False):
            if part.shape != shape:
                raise ShapeError(
                    f"for an input of shape {x.shape}, expected a state of shape {shape}, "
                    f"got {part.shape}"
                )
        return state


KINDS = {name: Kind(*cell) for name, cell in CELLS.items()}


class _Cell(Module):
    _kind: str
    weight_ih: Parameter
    weight_hh: Parameter
    bias_ih: Parameter | None
    bias_hh: Parameter | None

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        require_counts(input_size=input_size, hidden_size=hidden_size)
        self.input_size, self.hidden_size = input_size, hidden_size
        vars(self).update(KINDS[self._kind].weights(input_size, hidden_size, hidden_size, bias))

    def _step(self, x: TensorLike, hx: Any) -> tuple[Tensor, ...]:
        x, kind = as_tensor(x, like=self.weight_ih), KINDS[self._kind]
        if x.ndim not in (1, 2):
            raise ShapeError(f"expected one step, (batch, {self.input_size}); got shape {x.shape}")
        state = kind.state(hx, [(*x.shape[:-1], self.hidden_size)] * 2, x)
        if alone := x.ndim == 1:
            x, state = x[None], [part[None] for part in state]
        from_input = linear(x, self.weight_ih, self.bias_ih)
        new = kind.step(from_input, linear(state[0], self.weight_hh, self.bias_hh), *state)
        return tuple(part[0] for part in new) if alone else new


class RNNCell(_Cell):
    """`nonlinearity(linear(x) + linear(hx))`, for `x` of shape `(batch, input_size)`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: Nonlinearity = "tanh",
    ) -> None:
        require_choice("nonlinearity", nonlinearity, ["tanh", "relu"])
        self._kind = nonlinearity
        super().__init__(input_size, hidden_size, bias)

    def forward(self, x: TensorLike, hx: TensorLike | None = None) -> Tensor:
        return self._step(x, hx)[0]


class GRUCell(_Cell):
    """The next state, from `(batch, input_size)`. The gates are reset, update and new."""

    _kind = "gru"

    def forward(self, x: TensorLike, hx: TensorLike | None = None) -> Tensor:
        return self._step(x, hx)[0]


class LSTMCell(_Cell):
    """The next `(h, c)`, from `(batch, input_size)`. The gates are input, forget, cell, output."""

    _kind = "lstm"

    def forward(self, x: TensorLike, hx: Pair | None = None) -> tuple[Tensor, Tensor]:
        h, c = self._step(x, hx)
        return h, c
