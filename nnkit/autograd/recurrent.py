"""A cell run over time: step by step, or as one native loop forward and one backward.

Only the product with the hidden state is inside the loops. The weight's gradient is one product
over all steps, after them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import add
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from nnkit.autograd.composite import gradients_of
from nnkit.autograd.dispatch import attach
from nnkit.autograd.loops import natively, scan
from nnkit.autograd.modes import modes
from nnkit.autograd.ops.creation import ones
from nnkit.autograd.ops.joining import stack
from nnkit.autograd.ops.logic import where
from nnkit.autograd.ops.products import product
from nnkit.autograd.ops.shapes import flatten
from nnkit.autograd.records import Record
from nnkit.autograd.views import copied
from nnkit.backends.cpu.large import HEAVY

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
    whole = attach("recurrence", None, layer.pull, [*operands, results[1]], results[0])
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

    def pull(self, record: Record, g: Tensor, wanted: Sequence[int]) -> Sequence[Tensor]:
        *operands, from_hidden = record.all_operands()
        if not modes.recording:
            backward = partial(_Layer.backward, self, tuple(wanted))
            shares = natively(backward, g, g.wrap(record.result), from_hidden, *operands)
            if shares is not None:
                return shares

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
        shares = [
            product(rows.mT, flatten(history[0, :-1], 0, 1)),
            flatten(of_input, 0, 1).sum(0),
            rows.sum(0),
            *(each[0] for each in of_states),
            of_input,
        ]
        return [shares[position] for position in wanted]
