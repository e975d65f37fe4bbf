"""A function of stacks of matrices, run one matrix at a time so that its work stays in cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import TYPE_CHECKING

from nnkit.autograd.composite import gradients_of
from nnkit.autograd.dispatch import attach
from nnkit.autograd.loops import each, natively
from nnkit.autograd.modes import modes
from nnkit.autograd.records import Record
from nnkit.backends.cpu.large import FUSED
from nnkit.graph.primitives import Shape

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor


def matrix_by_matrix(
    name: str, function: partial[Tensor], operands: Sequence[Tensor], work: Shape
) -> Tensor:
    """`function(*operands)`, which is pure, and broadcasts all but the last two axes.

    Its one bound argument holds its settings.
    `work` is the shape of its largest intermediate. The backward pass keeps only operands.
    """
    identity = function.func, function.args[0]
    results = None
    # A trace goes by one matrix alone, so that a new batch size needs no other kernel.
    is_worthwhile = prod(work) >= FUSED if modes.trace is None else prod(work[-2:]) >= 1024
    if is_worthwhile and all(x.size for x in operands):
        results = natively(partial(_forward, *identity), *operands)
    if results is None:
        return function(*operands)

    def pull(record: Record, gradient: Tensor, wanted: Sequence[int]) -> Sequence[Tensor]:
        given = [gradient, *record.all_operands()]
        backward = partial(_backward, tuple(wanted), *identity)
        shares = None if modes.recording else natively(backward, *given)
        return gradients_of(function, wanted, *given) if shares is None else shares

    def redo(*operands: Tensor) -> Tensor:
        return matrix_by_matrix(name, function, operands, work)

    return attach(name, redo, pull, operands, results[0])


def _forward(function: Callable[..., Tensor], settings: object, *operands: Tensor) -> list[Tensor]:
    return each(lambda *matrices: [function(settings, *matrices)], *operands)


def _backward(
    wanted: Sequence[int], function: Callable[..., Tensor], settings: object, *given: Tensor
) -> list[Tensor]:
    return each(partial(gradients_of, partial(function, settings), wanted), *given)
