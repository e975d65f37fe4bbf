"""Recurrent cells, and one layer of them in one direction.

A cell takes the projections of the input and of the hidden state, and then the states. It gives
the next states, the hidden one first, and works element by element.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import add
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from nnkit.autograd.tensor import Tensor
from nnkit.backends.large import HEAVY
from nnkit.core.composite import gradients_of
from nnkit.core.conversion import cast, widen
from nnkit.core.dispatch import check, custom_vjp
from nnkit.core.modes import modes
from nnkit.core.promotion import TensorLike, as_floating, as_tensor, unify
from nnkit.core.tape import TapeNode
from nnkit.core.views import copied
from nnkit.errors import DTypeError, OutOfRangeError, ShapeError
from nnkit.ops.arithmetic import relu
from nnkit.ops.control_flow import natively, scan
from nnkit.ops.creation import arange, ones, zeros
from nnkit.ops.joining import stack
from nnkit.ops.logic import where
from nnkit.ops.products import product
from nnkit.ops.shapes import flatten

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor


States: TypeAlias = tuple["Tensor", ...]
Cell: TypeAlias = Callable[..., States]


def state_history(
    cell: Cell,
    steps: Sequence[Tensor],
    first: Sequence[Tensor],
    weight: Tensor,
    biases: Sequence[Tensor],
    projection: Tensor | None,
) -> tuple[Tensor, States]:
    """The hidden state after each step, and the last states.

    `steps` holds the projected inputs and, unless all steps count, a mask of those that do.
    """
    layer, operands = _Layer(cell, len(first)), [weight, *biases, *first, *steps]
    worthwhile = steps[0].size >= (HEAVY if modes.trace is None else 1)
    results = None
    if worthwhile and projection is None:
        results = natively(partial(_Layer.forward, layer), *operands)
    if results is None:
        history = layer.unrolled(*operands, projection=projection)
        return stack([states[0] for states in history[1:]]), history[-1]
    whole = custom_vjp("recurrence", None, layer.vjp, [*operands, results[1]], results[0])
    return whole[0, 1:], tuple(whole[:, -1])


class _Layer(NamedTuple):
    """Its operands are the weight, two biases, the first states, and the steps."""

    cell: Cell
    states: int

    def advance(
        self, from_hidden: Tensor, *given: Tensor, projection: Tensor | None = None
    ) -> States:
        """One step, given the states, the step's items and the two biases."""
        old, (from_input, *active, input_bias, bias) = given[: self.states], given[self.states :]
        new = self.cell(from_input + input_bias, from_hidden + bias, *old)
        if projection is not None:
            new = product(new[0], projection, transposed=True), *new[1:]
        return tuple(map(partial(where, *active), new, old)) if active else new

    def unrolled(
        self, weight: Tensor, *operands: Tensor, projection: Tensor | None = None
    ) -> list[States]:
        biases, history = operands[:2], [operands[2 : 2 + self.states]]
        for items in zip(*operands[2 + self.states :], strict=True):
            from_hidden = product(history[-1][0], weight, transposed=True)
            given = *history[-1], *items, *biases
            history.append(self.advance(from_hidden, *given, projection=projection))
        return history

    def forward(self, weight: Tensor, *operands: Tensor) -> list[Tensor]:
        """The states over time, stacked; and the projected hidden states, for `backward`."""

        def step(*given: Tensor) -> States:
            from_hidden = product(given[0], given[-1])
            return *self.advance(from_hidden, *given[:-1]), from_hidden

        first, steps = operands[2 : 2 + self.states], operands[2 + self.states :]
        *history, from_hidden = scan(step, first, steps, [*operands[:2], copied(weight.mT)])
        return [stack(history), from_hidden]

    def vjp(self, node: TapeNode, g: Tensor, wanted: Sequence[int]) -> Sequence[Tensor]:
        *operands, from_hidden = node.all_operands()
        if not modes.grad_enabled:
            backward = partial(_Layer.backward, self, tuple(wanted))
            cotangents = natively(backward, g, g.wrap(node.result), from_hidden, *operands)
            if cotangents is not None:
                return cotangents

        def whole(*operands: Tensor) -> Tensor:
            return stack([stack(states) for states in self.unrolled(*operands)], axis=1)

        return gradients_of(whole, wanted, g, *operands)

    def backward(
        self, wanted: Sequence[int], g: Tensor, history: Tensor, from_hidden: Tensor, *rest: Tensor
    ) -> list[Tensor]:
        count = self.states
        weight, biases, steps = rest[0], rest[1:3], rest[3 + count :]

        def step(*given: Tensor) -> States:
            later, direct, (*operands, weight) = (
                given[:count],
                given[count:][:count],
                given[2 * count :],
            )

            def pulled(*operands: Tensor) -> Tensor:
                terms = [(x * y).sum() for x, y in zip(self.advance(*operands), later, strict=True)]
                return reduce(add, terms)

            one = ones((), weight.dtype)
            of_hidden, *of_states, of_input = gradients_of(pulled, range(count + 2), one, *operands)
            of_states[0] = of_states[0] + product(of_hidden, weight)
            return *map(add, of_states, direct), of_hidden, of_input

        sequences = [*g[:, :-1], from_hidden, *history[:, :-1], *steps]
        *of_states, of_hidden, of_input = scan(
            step, [*g[:, -1]], sequences, [*biases, weight], True
        )
        rows = flatten(of_hidden, 0, 1)
        cotangents = [
            product(rows.mT, flatten(history[0, :-1], 0, 1)),
            flatten(of_input, 0, 1).sum(0),
            rows.sum(0),
            *(each[0] for each in of_states),
            of_input,
        ]
        return [cotangents[position] for position in wanted]


def tanh_cell(from_input: Tensor, from_hidden: Tensor, hidden: Tensor) -> States:
    return ((from_input + from_hidden).tanh(),)


def relu_cell(from_input: Tensor, from_hidden: Tensor, hidden: Tensor) -> States:
    return (relu(from_input + from_hidden),)


def lstm_cell(from_input: Tensor, from_hidden: Tensor, hidden: Tensor, memory: Tensor) -> States:
    admit, keep, candidate, emit = (from_input + from_hidden).split(sections=4, axis=-1)
    memory = keep.sigmoid() * memory + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * memory.tanh(), memory


def gru_cell(from_input: Tensor, from_hidden: Tensor, hidden: Tensor) -> States:
    new, old = (x.split(sections=3, axis=-1) for x in (from_input, from_hidden))
    reset, keep = ((new[gate] + old[gate]).sigmoid() for gate in (0, 1))
    candidate = (new[2] + reset * old[2]).tanh()
    return (candidate + keep * (hidden - candidate),)


def recur(
    cell: Cell,
    x: TensorLike,
    state: Sequence[TensorLike],
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    *,
    weight_hr: Tensor | None = None,
    lengths: TensorLike | None = None,
    reverse: bool = False,
) -> tuple[Tensor, States]:
    """The hidden state after each step of `x`, which is `(time, batch, in)`; and the last states.

    Steps past a sample's length are skipped, and give zeros. The work is in float32 or wider.
    """
    x, weight_ih, *first = map(as_floating, unify(x, weight_ih, *state))
    if x.ndim != 3 or x.shape[2] != weight_ih.shape[1] or not len(x):
        raise ShapeError(
            f"expected at least one step of samples with {weight_ih.shape[1]} features, got "
            f"shape {x.shape}"
        )
    widths = [weight_hh.shape[1], weight_hh.shape[1] if weight_hr is None else weight_hr.shape[1]]
    for each, width in zip(first, widths, strict=False):
        if each.shape != (x.shape[1], width):
            raise ShapeError(f"expected a state of shape {(x.shape[1], width)}, got {each.shape}")

    dtype, steps = x.dtype, [widen(x)]
    if lengths is not None:
        active = _active(as_tensor(lengths, x), *x.shape[:2])
        steps = [where(active, steps[0], 0), active]  # padding may hold anything
    steps = [each.flip(0) for each in steps] if reverse else steps
    steps[0] = product(steps[0], widen(weight_ih), transposed=True)
    no_bias = zeros(len(weight_ih), steps[0].dtype, x.device)
    biases = [no_bias if bias is None else widen(bias) for bias in (bias_ih, bias_hh)]
    outputs, last = state_history(
        cell,
        steps,
        [widen(each) for each in first],
        widen(weight_hh),
        biases,
        None if weight_hr is None else widen(weight_hr),
    )
    outputs = outputs if lengths is None else where(steps[1], outputs, 0)
    outputs = outputs.flip(0) if reverse else outputs
    return cast(outputs, dtype), tuple(cast(each, dtype) for each in last)


def _active(lengths: Tensor, steps: int, batch: int) -> Tensor:
    if lengths.dtype.kind not in "iu":
        raise DTypeError(f"expected integer lengths, got {lengths.dtype}")
    if lengths.shape != (batch,):
        raise ShapeError(f"expected a length for each of {batch} samples, got {lengths.shape}")
    lengths = lengths.to("int64")
    check(
        ((lengths >= 0) & (lengths <= steps)).all(),
        lambda: OutOfRangeError(f"expected lengths from 0 to the {steps} steps of the input"),
    )
    return (arange(steps, device=lengths.device)[:, None] < lengths)[..., None]
