"""A compiled run on ragged data that is killed ends with the bytes of an unbroken one.

Each process meets the shapes in another order, so no result may depend on those that came before.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nnkit as nn
from nnkit import functional as F
from nnkit.train import Batches
from tests.train.runs import files, fit, graphs, network, node_loss, union


def tagging(model, x, y):
    return F.cross_entropy(model(x).swapaxes(1, 2), y)


def train(folder, kind, last_step):
    """21 steps if padded, and 12 of accumulated batches if collated."""

    def batches(count, seed, **options):
        items = graphs(np.random.default_rng(seed).integers(0, 40, count), seed)
        if kind == "collated":
            return Batches(items, batch_size=4, collate=union, **options)
        pairs = [(x.nodes, x.labels.tolist()) for x in items]
        return Batches(pairs, batch_size=4, pad=(0, -100), **options)

    def callback(run):
        if run.step == int(last_step):
            os.kill(os.getpid(), signal.SIGKILL)

    nn.seed(0)
    model = network(nn.LayerNorm(8), nn.Dropout(0.25)).build()
    fit(
        model,
        batches(25, 0, shuffle=True, prefetch=2),
        3,
        nn.optim.AdamW(model, lr=1e-2),
        node_loss if kind == "collated" else tagging,
        validation=batches(6, 1),
        folder=folder,
        callback=callback,
        accumulate=2 if kind == "collated" else 1,
        save_every=2,
        log_every=1,
    )


@pytest.mark.parametrize("kind", ["padded", "collated"])
def test_a_killed_run_ends_with_the_same_bytes(kind, tmp_path):
    def run(name, last_step=0):
        command = [sys.executable, "-m", __name__, tmp_path / name, kind, str(last_step)]
        return subprocess.run(command, cwd=Path(__file__).parents[2], timeout=600).returncode

    assert run("whole") == 0
    for last_step, saved in [(3, 2), (9, 8), (11, 10)]:
        assert run("broken", last_step) == -signal.SIGKILL
        assert max((tmp_path / "broken").glob("step-*")).stem == f"step-{saved:08}"
    assert run("broken") == 0
    assert files(tmp_path / "broken") == files(tmp_path / "whole")


if __name__ == "__main__":
    train(*sys.argv[1:])
