"""A recommender is trained, refactored in the middle of its run, and averaged for serving."""

import subprocess
import sys

import numpy as np
import pytest

import nnkit as nn
from nnkit import functional as F
from tests.helpers import assert_equal

resource = pytest.importorskip("resource")

ROWS, WIDTH = 2_000_000, 64  # users and items share the table, of 512 MB
MEMORY_CAP = 300_000_000


def tower():
    return nn.Sequential(nn.Linear(2 * WIDTH, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))


class Recommender(nn.Module):
    def __init__(self):
        self.table = nn.Embedding(ROWS, WIDTH, sparse=True)
        self.tower = tower()

    def forward(self, pairs):
        return self.tower(self.table(pairs).flatten(1))[:, 0]


class Refactored(nn.Module):
    """The same model, with other names in another order."""

    def __init__(self):
        self.scorer = tower()
        self.embeddings = nn.Embedding(ROWS, WIDTH, sparse=True)

    def forward(self, pairs):
        return self.scorer(self.embeddings(pairs).flatten(1))[:, 0]


RENAME = {r"\btable\.": "embeddings.", r"\btower\.": "scorer."}


def clicks():
    """Pairs of 2,000 active users and items from all over the table. Some items are liked."""
    rng = np.random.default_rng(0)
    users, items = rng.choice(ROWS, (2, 2000), replace=False)
    pairs = np.stack([rng.choice(users, 51_200), rng.choice(items, 51_200)], axis=1)
    return pairs, (pairs[:, 1] % 2).astype("float32")


def new_run(model, table):
    """One optimizer trains the table by its touched rows, and the tower as a whole."""
    groups = {table: {"touched_rows_only": True, "lr_scale": 10.0}}
    return {
        "model": model,
        "optimizer": nn.optim.AdamW(model, lr=3e-3, groups=groups, clip_norm=1.0),
        "data": nn.train.Batches(*clicks(), batch_size=1024, shuffle=True, seed=0),
    }


def train(run, until):
    """Goes on up to step `until`, and gives the losses."""
    model, optimizer, losses = run["model"], run["optimizer"], []

    @nn.compile
    def step(pairs, clicked):
        loss = F.binary_cross_entropy_with_logits(model(pairs), clicked)
        optimizer.step(loss.backward())
        return loss

    while True:
        for batch in run["data"]:
            losses.append(step(*batch).item())
            if optimizer.steps == until:
                return losses


def capped(*arguments):
    """Runs Python with no more than the cap of address space, its libraries included."""

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))

    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, preexec_fn=cap, capture_output=True, text=True)


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    for path in tmp_path.iterdir():  # pytest would keep these 7 GB
        path.unlink()


def test_a_large_recommender_is_trained_renamed_resumed_and_averaged(folder):
    # Train, and stop in the middle of an epoch. The unbroken run goes on.
    unbroken = new_run(Recommender().build(seed=0), "table")
    first_rows = unbroken["model"].table.weight[:10_000].numpy()
    assert train(unbroken, until=70)[0] > 0.6
    nn.save(unbroken, folder / "stopped.safetensors")
    expected = train(unbroken, until=130)
    assert expected[-1] < 0.05
    nn.save(unbroken, folder / "unbroken.safetensors", only="model")
    moved = (unbroken["model"].table.weight[:10_000].numpy() != first_rows).any(axis=1)
    assert_equal(moved, np.isin(np.arange(10_000), clicks()[0]))
    del unbroken

    # Resume under the new names, as the error advises.
    run = new_run(Refactored(), "embeddings")
    with pytest.raises(nn.errors.CheckpointError) as refusal:
        nn.load(run, folder / "stopped.safetensors")
    assert all(f"{old!r}: {new!r}" in str(refusal.value) for old, new in RENAME.items())
    assert not nn.load(run, folder / "stopped.safetensors", rename=RENAME).skipped
    losses, paths = [], [folder / f"step-{steps}.safetensors" for steps in (90, 110, 130)]
    for path in paths:
        losses += train(run, until=run["optimizer"].steps + 20)
        nn.save(run, path)
    del run
    assert losses == expected
    assert nn.checkpoint.diff(
        folder / "unbroken.safetensors", paths[-1], key="model", rename=RENAME
    ).equal

    # Average the models of the three, in less memory than one table takes.
    soup = folder / "soup.safetensors"
    read_whole = "import sys, nnkit; nnkit.checkpoint.read(sys.argv[1])"
    assert "MemoryError" in capped("-c", read_whole, folder / "unbroken.safetensors").stderr
    done = capped("-m", "nnkit.cli", "average", soup, *paths, "--key=model", "--dtype=bfloat16")
    assert done.returncode == 0, done.stderr

    served = Refactored().to("bfloat16")
    assert not nn.load(served, soup).cast
    sources = [nn.checkpoint.read(path, key="model", mmap=True) for path in paths]
    for name, actual in served.state_dict().items():
        for start in range(0, len(actual), 100_000):
            rows = slice(start, start + 100_000)
            mean = np.mean([source[name][rows] for source in sources], axis=0, dtype="float64")
            assert (abs(actual[rows] - mean) <= 2**-8 * abs(mean)).all()  # one rounding
    pairs, clicked = clicks()
    assert np.mean((served.eval()(pairs) > 0).numpy() == clicked) > 0.99
