"""Each port follows PyTorch's losses from the same weights, on batches whose sizes vary."""

import pytest

import nnkit as nn
from benchmarks import peers
from benchmarks.ports import NAMES, port
from tests.helpers import assert_close

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("name", NAMES)
def test_a_port_trains_as_in_pytorch(name, monkeypatch):
    job = port(name)
    assert job.import_torch is peers.import_torch
    monkeypatch.setattr(job, "import_torch", lambda: torch)  # its speed does not matter here
    weights, batches = job.weights(True), job.batches(10, True)
    assert len({tuple(x.shape for x in batch) for batch in batches}) > 2
    compiled = nn.compile(job.nnkit_step(weights, True))
    steps = job.torch_step(weights, True), job.nnkit_step(weights, True), compiled
    expected, *ours = ([step(*batch).item() for batch in batches] for step in steps)
    for losses in ours:
        assert_close(losses, expected, 2e-5)
    assert compiled.traces <= 4
