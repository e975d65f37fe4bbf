"""Times `nn.train.fit` beside a hand-written compiled loop over the same shuffled arrays."""

import argparse
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
from rich.console import Console
from rich.table import Table

import nnkit as nn
from benchmarks.workloads import LEARNING_RATE, WORKLOADS, Workload
from nnkit import functional as F


def loss_of(model, x, y):
    return F.cross_entropy(model(x), y)


def by_hand(model, optimizer, x, y, batch_size, epochs, folder) -> list[float]:
    """The time at which each epoch ended. With a folder, it saves once an epoch."""

    @nn.compile
    def step(x, y):
        loss = loss_of(model, x, y)
        optimizer.step(loss.backward())
        return loss

    rng, ends = np.random.default_rng(0), []
    for _ in range(epochs):
        order = rng.permutation(len(x))
        for start in range(0, len(x), batch_size):
            chosen = order[start : start + batch_size]
            step(x[chosen], y[chosen])
        ends.append(time.perf_counter())
        if folder:
            nn.save({"model": model, "optimizer": optimizer}, Path(folder, "run.safetensors"))
    return ends


def by_fit(model, optimizer, x, y, batch_size, epochs, folder) -> list[float]:
    ends = []

    def note(run):
        if run.metrics:
            ends.append(time.perf_counter())

    batches = nn.train.Batches(x, y, batch_size=batch_size, shuffle=True, seed=0)
    nn.train.fit(model, optimizer, loss_of, batches, epochs, folder=folder, callback=note)
    return ends


def epoch_seconds(loop, workload: Workload, data, saves: bool) -> list[float]:
    """Of four epochs, after one that traces."""
    model = workload.made_with(nn, F).build(seed=0)
    optimizer = nn.optim.AdamW(model, lr=LEARNING_RATE)
    with TemporaryDirectory() as folder:
        ends = loop(model, optimizer, *data, workload.batch[0], 5, folder if saves else None)
    return [after - before for before, after in pairwise(ends)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=["mlp", "tiny", "odd"], default="mlp")
    parser.add_argument("--samples", type=int, default=60_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    workload, rng = WORKLOADS[options.workload], np.random.default_rng(0)
    x = rng.standard_normal((options.samples, *workload.batch[1:]), "float32")
    data = x, rng.integers(0, workload.classes, options.samples)
    steps = -(-options.samples // workload.batch[0])

    table = Table("", "by hand, ms a step", "fit, ms a step", "fit costs")
    for label, saves in {"no files": False, "saving each epoch": True}.items():
        times = {by_hand: [], by_fit: []}
        for _ in range(options.rounds):
            for loop, found in times.items():
                found += epoch_seconds(loop, workload, data, saves)
        hand, fitted = (median(found) / steps * 1e3 for found in times.values())
        table.add_row(label, f"{hand:.4f}", f"{fitted:.4f}", f"{fitted / hand - 1:+.1%}")
    Console().print(table)


if __name__ == "__main__":
    main()
