"""A trial of the user's code passes over its errors, and over no others."""

import math
import signal

import pytest

import nnkit as nn
from nnkit.train.savepoints import Savepoint, possibly_undefined


@pytest.mark.parametrize(
    "undefined",
    [
        lambda: [][0],
        lambda: None.x,
        lambda: nn.zeros(2) + nn.zeros(3),
        lambda: int(nn.tensor(math.nan)),
    ],
)
def test_an_error_of_the_user_is_passed_over(undefined):
    with possibly_undefined():
        undefined()
        pytest.fail("it was defined")


def test_a_bug_of_nnkit_is_not():
    with pytest.raises(AttributeError), possibly_undefined():
        Savepoint([None])


def test_nor_is_what_a_signal_handler_raises():
    usual = signal.signal(signal.SIGINT, lambda *_: 1 / 0)
    try:
        with pytest.raises(ZeroDivisionError), possibly_undefined():
            signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, usual)
