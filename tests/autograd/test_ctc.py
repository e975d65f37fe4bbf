"""`F.ctc_loss` against a sum over every alignment."""

from itertools import groupby, product

import numpy as np
import pytest

import nnkit as nn
from nnkit import functional as F
from tests.helpers import assert_close


def by_enumeration(log_probs, target):
    steps, classes = log_probs.shape
    paths = product(range(classes), repeat=steps)
    fitting = [x for x in paths if [label for label, _ in groupby(x) if label] == list(target)]
    return -np.logaddexp.reduce([log_probs[np.arange(steps), x].sum() for x in fitting])


def losses_and_gradient(x, *rest):
    losses = F.ctc_loss(x, *rest, reduction="none", zero_infinity=True)
    return losses, nn.grad(losses.sum(), x)


def test_every_length_in_one_trace():
    rng, compiled = np.random.default_rng(0), nn.compile(losses_and_gradient)
    for time, batch in [(5, 8), (6, 9), (4, 7)]:
        steps, counts = rng.integers(1, time + 1, batch), rng.integers(0, 4, batch)
        counts[0] = time + 2
        targets, x = [rng.integers(1, 3, n) for n in counts], rng.normal(size=(time, batch, 3))
        x[np.arange(time)[:, None] >= steps], x[0, :, 1] = np.nan, -np.inf
        expected = [by_enumeration(x[:n, k], targets[k]) for k, n in enumerate(steps)]
        given = nn.tensor(x, requires_grad=True), np.concatenate(targets), steps, counts
        losses, gradient = compiled(*given)
        assert_close(losses, np.nan_to_num(expected, posinf=0), 1e-12)
        assert_close(gradient, losses_and_gradient(*given)[1], 1e-12)
        assert_close(gradient.sum((0, 2)), -steps * np.isfinite(expected), 1e-12)
    assert compiled.traces == 1


def test_an_impossible_target_stops_the_optimizer():
    model = nn.Linear(1, 3).build(0)
    loss = F.ctc_loss(F.log_softmax(model(nn.ones((2, 1, 1)))), [[1, 1]], [2], [2])
    assert loss.item() == np.inf
    with pytest.raises(nn.errors.NonFiniteError):
        nn.optim.SGD(model, 0.1).step(loss.backward())


def test_padding_is_not_read_and_targets_may_be_empty():
    x = np.log(np.full((3, 1, 2), 0.5))
    for targets in ([[-1, 9]], np.zeros((1, 0), int), []):
        assert_close(F.ctc_loss(x, targets, [3], [0]), 3 * np.log(2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": [[1, 0]]}, "other than the blank 0, got 0"),
        ({"targets": [[3, 1]]}, "from 0 to 2 other than the blank 0, got 3"),
        ({"targets": [[1.0, 2.0]]}, "integers as targets"),
        ({"targets": [1, 2, 1]}, "add up to 3, got 2"),
        ({"input_lengths": [5]}, "input_lengths from 0 to 4, got 5"),
        ({"target_lengths": [-1]}, "target_lengths from 0 to 2, got -1"),
        ({"log_probs": np.zeros((1, 4, 3))}, "with time first"),
        ({"log_probs": np.zeros(3)}, r"shape \(time, batch, classes\)"),
        ({"blank": 3}, "a blank among the 3 classes"),
        ({"reduction": "average"}, "expected the reduction"),
    ],
)
def test_mistakes(change, message):
    given = {"log_probs": np.zeros((4, 1, 3)), "targets": [[1, 2]]}
    with pytest.raises(nn.Error, match=message):
        F.ctc_loss(**given | {"input_lengths": [4], "target_lengths": [2]} | change)
