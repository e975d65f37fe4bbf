"""The native loops of a recurrent layer, against the same layer run step by step."""

import numpy as np
import pytest

import nnkit as nn
from nnkit.functional.recurrence import gru_cell, lstm_cell, recur, tanh_cell
from tests.helpers import assert_close


@pytest.mark.parametrize(
    ("cell", "gates", "states", "padded", "reverse"),
    [(lstm_cell, 4, 2, False, False), (gru_cell, 3, 1, True, True), (tanh_cell, 1, 1, True, False)],
)
def test_loops_match_single_steps(cell, gates, states, padded, reverse, mode, monkeypatch):
    rng, (steps, batch, width) = np.random.default_rng(0), (40, 19, 24)
    rows = gates * width
    shapes = [(steps, batch, 7), (rows, 7), (rows, width), (rows,), (rows,)]
    shapes += [(batch, width)] * states
    leaves = [nn.tensor(rng.normal(0, 0.3, shape), requires_grad=True) for shape in shapes]
    lengths = rng.integers(0, steps + 1, batch) if padded else None

    def run(*given):
        y, last = recur(cell, given[0], given[5:], *given[1:5], lengths=lengths, reverse=reverse)
        loss = y.square().sum() + last[-1].square().sum()
        return y.detach(), *nn.grad(loss, given)

    results = mode(run)(*leaves)
    monkeypatch.setenv("NNKIT_JIT", "0")
    for result, expected in zip(results, run(*leaves), strict=True):
        assert_close(result, expected, 1e-9, 1e-11)
