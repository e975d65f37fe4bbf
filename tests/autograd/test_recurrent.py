"""The native loops of a recurrent layer, against the same layer run step by step."""

import numpy as np
import pytest

import nnkit as nn
from nnkit.functional.recurrence import recur
from tests.helpers import assert_close, forcing


@pytest.mark.parametrize(
    ("cell", "gates", "states", "padded", "reverse"),
    [("lstm", 4, 2, False, False), ("gru", 3, 1, True, True), ("tanh", 1, 1, True, False)],
)
def test_loops_match_single_steps(cell, gates, states, padded, reverse, mode):
    rng, (steps, batch, width) = np.random.default_rng(0), (40, 19, 24)
    rows = gates * width
    shapes = [(steps, batch, 7), (rows, 7), (rows, width), (rows,), (rows,)]
    shapes += [(batch, width)] * states
    leaves = [nn.tensor(rng.normal(0, 0.3, shape), requires_grad=True) for shape in shapes]
    lengths = rng.integers(0, steps + 1, batch) if padded else None

    def run(*arguments):
        *given, create_graph = arguments
        y, last = recur(cell, given[0], given[5:], *given[1:5], lengths=lengths, reverse=reverse)
        loss = y.square().sum() + last[-1].square().sum()
        return y.detach(), *nn.grad(loss, given, create_graph)

    wrapped = mode(run)
    with forcing("native") as ran:
        results = wrapped(*leaves, False)
    with forcing("op by op"):  # a graph of the gradient makes the tape follow each step
        for result, expected in zip(results, run(*leaves, True), strict=True):
            assert_close(result, expected, 1e-9, 1e-11)
    if mode is nn.compile:
        assert wrapped.explain().count("= scan(") == 2
    else:
        assert {"_recurrence", "_recurrence_gradient"} <= set(ran)
