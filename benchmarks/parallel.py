"""Times `fit` on one single-threaded rank and on several, each with the same batch size.

Run it without mpiexec, which it starts. Needs the `mpi` extra.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from statistics import median

import numpy as np
from rich.console import Console
from rich.table import Table

import nnkit as nn
from benchmarks.workloads import LEARNING_RATE, WORKLOADS
from nnkit import functional as F

WARM_STEPS = 3


def measure(name: str, steps: int) -> None:
    """On each rank. The first prints the seconds of a step and of a reduction, and its bytes."""
    world, workload, rng = nn.train.world(), WORKLOADS[name], np.random.default_rng(0)
    nn.set_num_threads(1)
    size, shape = workload.batch[0], workload.batch[1:]
    count = size * world.size * (WARM_STEPS + steps)
    if workload.ids is None:
        x = rng.standard_normal((count, *shape), "float32")
    else:
        x = rng.integers(0, workload.ids, (count, *shape))
    y = rng.integers(0, workload.classes, x.shape if name == "gpt" else count)
    model, ends = workload.made_with(nn, F).build(seed=0), []
    nn.train.fit(
        model,
        nn.optim.AdamW(model, lr=LEARNING_RATE),
        lambda model, x, y: F.cross_entropy(model(x), y.reshape(-1)),
        nn.train.Batches(x, y, batch_size=size),
        epochs=1,
        callback=lambda run: ends.append(time.perf_counter()),
        progress=False,
    )
    bucket, sums = np.ones(model.num_parameters(), "float32"), []
    for _ in range(30):
        world.sum(bucket)
        sums.append(time.perf_counter())
    if world.rank == 0:
        step = (ends[-1] - ends[WARM_STEPS - 1]) / steps
        print(json.dumps([step, median(np.diff(sums)), bucket.nbytes]))


def launch(ranks: int, together: str) -> list[float]:
    """The slowest result. Ranks that are not together show what sharing the machine costs."""
    command = ["mpiexec", "-n", str(ranks), sys.executable, "-m", "benchmarks.parallel"]
    environment = os.environ | {"NNKIT_PARALLEL": together}
    output = subprocess.check_output([*command, *sys.argv[1:], "--as-rank"], env=environment)
    return max(map(json.loads, re.findall(rb"\[.*?\]", output)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=["gpt", "cnn", "lstm", "mlp"], default="gpt")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        measure(options.workload, options.steps)
        return

    count = options.ranks
    jobs = {"1 rank": (1, "1"), f"{count} apart": (count, "0"), f"{count} ranks": (count, "1")}
    rounds = {label: [] for label in jobs}
    for _ in range(options.rounds):
        for label, job in jobs.items():
            rounds[label].append(launch(*job))
    table = Table("", "ms a step", "ms a reduction", "MB reduced", "samples a second")
    for label, (ranks, _) in jobs.items():
        step, reduction, size = min(rounds[label])
        speedup = ranks * min(rounds["1 rank"])[0] / step
        figures = step * 1e3, reduction * 1e3, size / 1e6
        table.add_row(label, *(f"{figure:.2f}" for figure in figures), f"{speedup:.2f}x")
    Console().print(table)


if __name__ == "__main__":
    main()
