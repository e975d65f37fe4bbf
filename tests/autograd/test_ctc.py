"""`F.ctc_loss` at its edges."""

import numpy as np
import pytest

import nnkit as nn
from nnkit import functional as F
from tests.helpers import assert_close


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
