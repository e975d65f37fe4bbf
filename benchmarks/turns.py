"""Times many short calls beside PyTorch's."""

import multiprocessing
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import numpy as np


def seconds(call: Callable) -> float:
    once = min(timeit.repeat(call, number=1, repeat=3))
    number, repeat = max(1, int(0.005 / once)), 5 if once < 0.02 else 1
    return min(timeit.repeat(call, number=number, repeat=repeat)) / number


def _each(timer: Callable, cases: Sequence[tuple]) -> np.ndarray:
    return np.array([timer(*case) for case in cases])


@contextmanager
def in_turns(ours: Callable, theirs: Callable, rounds: int) -> Iterator[Callable]:
    """Gives a function from a list of cases to the best `timer(*case)` of each side.

    Each library has its own process, and they take turns: thread pools in one process fight.
    """
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as first, ProcessPoolExecutor(1, spawn) as second:

        def measure(cases: Sequence[tuple]) -> list[np.ndarray]:
            found = []
            for home, timer in [(first, ours), (second, theirs)] * rounds:
                time.sleep(0.25)
                found.append(home.submit(_each, timer, cases).result())
            return [np.min(found[side::2], axis=0) for side in (0, 1)]

        yield measure
