"""A run that is stopped, and resumed in a new process, is the unbroken run."""

import subprocess
import sys
from pathlib import Path

import pytest

import nnkit as nn
from tests.helpers import Classifier, batch, tied_pair, training_step

ROWS, BATCH = 30, 6


def train(source, target, until):
    model = Classifier()
    optimizer = nn.optim.AdamW(model, lambda step: 0.05 / (1 + step))
    order, progress = nn.Buffer((ROWS,), nn.init.zeros, "int64"), nn.State(step=0)
    run = {"model": model, "optimizer": optimizer, "order": order, "rng": nn.rng, "run": progress}
    if source:
        nn.load(run, source)
    else:
        nn.seed(0)
        nn.visitors.build(run)
    step, (x, y) = training_step(model, optimizer), batch(rows=ROWS)
    while progress.step < until:
        if not (start := progress.step * BATCH % ROWS):
            order.assign(nn.random.permutation(ROWS))
        rows = order.numpy()[start : start + BATCH]
        step(x[rows], y[rows])
        progress.step += 1
    nn.save(run, target)


def test_stopping_in_the_middle_of_a_shuffled_epoch_changes_no_bit(tmp_path):
    unbroken, stopped, resumed = (tmp_path / name for name in "abc")
    train(None, unbroken, 40)
    train(None, stopped, 23)
    program = f"import sys; from {__name__} import train; train(*sys.argv[1:], 40)"
    command = [sys.executable, "-c", program, stopped, resumed]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    assert resumed.read_bytes() == unbroken.read_bytes() != stopped.read_bytes()


@pytest.mark.parametrize("name", ["a.pt", "a.pth", "a.bin", "a.npz", "a.index.json", "folder/"])
def test_a_whole_run_survives_every_format(name, tmp_path):
    def new_run():
        model = Classifier().to("bfloat16")
        parts = {"again": model, "pair": tied_pair(), "run": nn.State(best=float("inf"), note="")}
        return {"model": model, "optimizer": nn.optim.AdamW(model), "rng": nn.rng, **parts}

    run = nn.visitors.build(new_run(), 0)
    training_step(run["model"], run["optimizer"])(*batch())
    run["run"].note, run["optimizer"].lr = "é", 0.25
    nn.save(run, tmp_path / "before")
    nn.save(run, f"{tmp_path}/{name}")
    nn.random.normal((2,))
    nn.load(resumed := new_run(), f"{tmp_path}/{name}")
    nn.save(resumed, tmp_path / "after")
    assert (tmp_path / "after").read_bytes() == (tmp_path / "before").read_bytes()

    nn.save(nn.Parameter.of([1.0]), f"{tmp_path}/{name}")  # whose name is empty
    assert nn.load(nn.Parameter.of([0.0]), f"{tmp_path}/{name}").loaded == [""]
