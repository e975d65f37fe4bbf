import numpy as np
import pytest

import nnkit as nn
from tests.helpers import assert_close

torch = pytest.importorskip("torch")

LOSSES = {
    "rosenbrock": lambda x: (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum(),
    "flat": lambda x: 1e-3 * ((x - 30) ** 2 + 1).sqrt().sum() + 1e-4 * x[0] ** 2,
    "wavy": lambda x: (3 * x).sin().sum() + 0.1 * (x * x).sum(),
}
WOLFE = {"line_search_fn": "strong_wolfe"}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    "options",
    [
        {"lr": 0.1, "max_iter": 3},  # with no line search, longer runs magnify rounding
        {"lr": 0.5, "max_iter": 4, "history_size": 2, "tolerance_change": 1e-2},
        {"max_iter": 6, **WOLFE},
        {"max_iter": 1, **WOLFE},
        {"lr": 30, "max_iter": 4, "max_eval": 20, "history_size": 3, **WOLFE},
        {"lr": 0.01, "max_iter": 5, "max_eval": 9, "tolerance_grad": 1e-2, **WOLFE},
    ],
)
def test_it_evaluates_the_same_points(loss, options):
    start, ours_seen, theirs_seen = np.array([-1.2, 1.0, 0.3, 0.7]), [], []
    ours, theirs = nn.Parameter.of(start, "float64"), torch.tensor(start, requires_grad=True)
    optimizer, reference = nn.optim.LBFGS(ours, **options), torch.optim.LBFGS([theirs], **options)

    def our_closure():
        ours_seen.append(ours.numpy())
        return LOSSES[loss](ours)

    def their_closure():
        theirs_seen.append(theirs.detach().numpy().copy())
        reference.zero_grad()
        (value := LOSSES[loss](theirs)).backward()
        return value.detach()

    for _ in range(3):
        assert_close(optimizer.step(our_closure), reference.step(their_closure), rtol=1e-7)
    assert_close(np.array(ours_seen), np.array(theirs_seen), rtol=1e-6)
    assert_close(ours, theirs.detach(), rtol=1e-6)
