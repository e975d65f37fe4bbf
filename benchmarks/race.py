"""Times training steps side by side.

Each contender has a process of its own, since thread pools in one process fight. They take turns
for several rounds, and each is given its best round.
"""

import multiprocessing
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from benchmarks.workloads import Workload

CHECKED_STEPS = 10
_SETTLE_SECONDS = 0.25  # lets the previous contender's threads go to sleep
_runner: dict = {}  # in each contender's process


class Timing(NamedTuple):
    step_seconds: float
    first_call_seconds: float


def _start(make_step: Callable, workload: Workload) -> tuple[list[float], float]:
    step, batches = _runner["step"], _runner["batches"] = make_step(workload), workload.batches()
    began = time.perf_counter()
    losses = [float(step(*batches[0]))]
    first_call = time.perf_counter() - began
    return losses + [float(step(*batch)) for batch in batches[1:CHECKED_STEPS]], first_call


def _round(seconds: float) -> float:
    step, batches = _runner["step"], _runner["batches"]
    steps, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        for x, y in batches:
            loss = step(x, y)
        float(loss)  # waits for work that is still queued
        steps += len(batches)
    return elapsed / steps


def race(
    contenders: Mapping[str, Callable], workload: Workload, rounds: int, seconds: float
) -> dict[str, Timing]:
    """Raises `AssertionError`, before timing, unless all reach the same losses."""
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        homes = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in contenders}
        starts = {
            name: homes[name].submit(_start, make_step, workload).result()
            for name, make_step in contenders.items()
        }
        reference, _ = next(iter(starts.values()))
        for name, (losses, _) in starts.items():
            np.testing.assert_allclose(losses, reference, rtol=1e-3, err_msg=f"losses of {name}")

        best = dict.fromkeys(contenders, float("inf"))
        for _ in range(rounds):
            for name, home in homes.items():
                time.sleep(_SETTLE_SECONDS)
                best[name] = min(best[name], home.submit(_round, seconds).result())
    return {name: Timing(best[name], starts[name][1]) for name in contenders}
