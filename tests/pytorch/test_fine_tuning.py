"""A whole job: a bfloat16 CNN from PyTorch learns a new task, and goes back in float16."""

import json

import numpy as np
import pytest
from sklearn.datasets import load_digits

import nnkit as nn
from nnkit import functional as F
from nnkit.cli.main import main
from tests.helpers import assert_close

torch = pytest.importorskip("torch")

DIGITS = load_digits()
IMAGES, LABELS = (DIGITS.images[:, None] / 16).astype("float32"), DIGITS.target
UNWRAP = r"^module\."


def features(library):
    return library.Sequential(
        library.Conv2d(1, 16, 3, padding=1, bias=False),
        library.BatchNorm2d(16),
        library.ReLU(),
        library.MaxPool2d(2),
        library.Conv2d(16, 32, 3, padding=1, bias=False),
        library.BatchNorm2d(32),
        library.ReLU(),
        library.Flatten(),
    )


class Theirs(torch.nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.features, self.head = features(torch.nn), torch.nn.Linear(512, classes)

    def forward(self, x):
        return self.head(self.features(x))


class Ours(nn.Module):
    def __init__(self, classes):
        self.features, self.head = features(nn), nn.Linear(512, classes)

    def forward(self, x):
        return self.head(self.features(x))


def train_in_pytorch(path):
    torch.manual_seed(0)
    wrapped = torch.nn.DataParallel(Theirs(10))
    optimizer = torch.optim.Adam(wrapped.parameters(), 1e-2)
    images, labels = torch.tensor(IMAGES[:512]), torch.tensor(LABELS[:512])
    for _ in range(30):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(wrapped(images), labels).backward()
        optimizer.step()
    wrapped.bfloat16().eval()
    run = {"epoch": 30, "state_dict": wrapped.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(run, path)
    return wrapped.module


@torch.no_grad()
def outputs_of(theirs):
    return theirs(torch.tensor(IMAGES).to(theirs.head.weight.dtype)).float().numpy()


def assert_agree(actual, expected, bits):
    """To within two roundings of the largest logit, in a dtype with that many bits of fraction."""
    assert_close(actual, expected, rtol=0, atol=2 * 2.0**-bits * abs(expected).max())


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `nnkit` in an empty folder, and gives what it printed as JSON."""

    def command(*words, code=0):
        capsys.readouterr()
        assert main([*words, "--json"]) == code
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    return command


@pytest.mark.parametrize("compiled", [False, True])
def test_a_pytorch_cnn_is_fine_tuned_and_handed_back(compiled, command):
    theirs = train_in_pytorch("digits.pt")

    # Inspect it.
    found = command("inspect", "digits.pt")
    assert (found["key"], found["left_out"]) == ("state_dict", ["optimizer"])
    assert list(found["tensors"]) == [f"module.{name}" for name in theirs.state_dict()]
    assert found["tensors"]["module.features.1.running_var"]["dtype"] == "bfloat16"

    # Load it, as the error advises, and match its outputs.
    model = Ours(10).to("bfloat16").eval()
    with pytest.raises(nn.errors.CheckpointError) as refusal:
        model.load("digits.pt")
    assert f"rename={ {UNWRAP: ''} }" in str(refusal.value)
    model.load("digits.pt", rename={UNWRAP: ""})
    assert_agree(model(IMAGES), outputs_of(theirs), bits=7)

    # Replace the head, freeze the rest, and learn to tell odd digits from even ones.
    model.freeze()
    model.head = nn.Linear(512, 2).to("bfloat16").build(seed=0)
    train, held_out = nn.train.split(IMAGES, LABELS % 2, fraction=0.2)
    run = nn.train.fit(
        model,
        nn.optim.AdamW(model, lr=nn.optim.schedules.cosine(2e-2, 140)),
        lambda model, x, y: F.cross_entropy(model(x), y),
        nn.train.Batches(*train, batch_size=64, shuffle=True, seed=0),
        epochs=6,
        validation=nn.train.Batches(*held_out, batch_size=360),
        metrics={"accuracy": nn.train.accuracy},
        compile=compiled,
    )
    assert run.history[-1]["accuracy"] > 0.95
    model.save("parity.safetensors")

    # Only the head has changed: not one running statistic, nor a count of batches.
    found = command("diff", "digits.pt", "parity.safetensors", "--rename", f"{UNWRAP}=", code=1)
    assert list(found["mismatched"]) == ["head.bias", "head.weight"]
    assert (found["changed"], found["only_in_first"], found["only_in_second"]) == ({}, [], [])

    # Export it, and run it in PyTorch.
    report = command("convert", "parity.safetensors", "parity.pt", "--dtype", "float16")
    assert {name.rpartition(".")[2] for name in report["kept"]} == {"running_mean", "running_var"}
    returned = Theirs(2).half().eval()
    returned.load_state_dict(torch.load("parity.pt", weights_only=True), strict=True)
    assert_agree(model.to("float32").eval()(IMAGES), logits := outputs_of(returned), bits=10)
    assert np.mean(logits.argmax(axis=1) == LABELS % 2) > 0.95
