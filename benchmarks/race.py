"""Times training steps side by side.

Each contender has a process of its own, since thread pools in one process fight. They take turns
for several rounds, and each is given its best round.
"""

import multiprocessing
import re
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.workloads import Workload

CHECKED_STEPS = 10
_TOLERANCES = {"float32": 1e-3, "bfloat16": 3e-2}
_SETTLE_SECONDS = 0.25  # lets the previous contender's threads go to sleep
_runner: dict = {}  # in each contender's process


class Timing(NamedTuple):
    step_seconds: float
    first_call_seconds: float
    peak_bytes: int


def _start(make_step: Callable, workload: Workload, weights: dict) -> tuple[list[float], float]:
    step = _runner["step"] = make_step(workload, weights)
    batches = _runner["batches"] = workload.batches()
    began = time.perf_counter()
    losses = [float(step(*batches[0]))]
    first_call = time.perf_counter() - began
    return losses + [float(step(*batch)) for batch in batches[1:CHECKED_STEPS]], first_call


def _round(seconds: float) -> float:
    step, batches = _runner["step"], cycle(_runner["batches"])
    steps, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        for _ in range(
            1 + steps // 4
        ):  # so the clock is read seldom, and slow steps overrun little
            loss = step(*next(batches))
            steps += 1
        float(loss)  # waits for work that is still queued
    return elapsed / steps


def memory(field: str) -> int:
    """This process's "VmRSS", or its peak "VmHWM". `getrusage` would count the parent's too."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def in_new_process(function: Callable, *arguments: object):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as home:
        return home.submit(function, *arguments).result()


def race(
    contenders: Mapping[str, Callable], workload: Workload, rounds: int, seconds: float
) -> dict[str, Timing]:
    """Raises `AssertionError`, before timing, unless all reach the same losses."""
    spawn, weights = multiprocessing.get_context("spawn"), workload.weights()
    with ExitStack() as stack:
        homes = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in contenders}
        starts = {
            name: homes[name].submit(_start, make_step, workload, weights).result()
            for name, make_step in contenders.items()
        }
        reference, _ = next(iter(starts.values()))
        for name, (losses, _) in starts.items():
            np.testing.assert_allclose(
                losses, reference, _TOLERANCES[workload.dtype], err_msg=f"losses of {name}"
            )

        best = dict.fromkeys(contenders, float("inf"))
        for _ in range(rounds):
            for name, home in homes.items():
                time.sleep(_SETTLE_SECONDS)
                best[name] = min(best[name], home.submit(_round, seconds).result())
        peaks = {name: home.submit(memory, "VmHWM").result() for name, home in homes.items()}
    return {name: Timing(best[name], starts[name][1], peaks[name]) for name in contenders}
