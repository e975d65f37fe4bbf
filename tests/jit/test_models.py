"""What compiled training promises, on a small model of each kind that the benchmarks time."""

import tracemalloc

import numpy as np
import pytest

import nnkit as nn
from benchmarks.workloads import Workload
from nnkit import functional as F
from nnkit.backends.cpu.runtime import loader
from tests.helpers import assert_close, fingerprint, training_step

MODELS = {
    "mlp": Workload("mlp", ((20, 80, 5),), (20,), 5),
    "cnn": Workload("cnn", ((2, 20), 12, 5), (2, 12, 12), 5),
    "gpt": Workload("gpt", (20, 70, 16, 2, 1), (70,), 20, ids=20),
    "lstm": Workload("recurrent", ("LSTM", 6, 20, 5), (9, 6), 5),
    "nnue": Workload("nnue", (50, 140, 2), (2, 6), 2, ids=50),
}
for_models = pytest.mark.parametrize("workload", MODELS.values(), ids=MODELS)


def batches(workload, size):
    return workload._replace(batch=(size, *workload.batch)).batches()[:3]


def trainer(workload):
    model = workload.made_with(nn, F).build(0)
    return model, nn.compile(training_step(model, nn.optim.SGD(model, lr=0.1)))


@for_models
def test_kernels_follow_plain_numpy(workload, monkeypatch):
    outcomes = []
    for switch in "10":
        monkeypatch.setenv("NNKIT_JIT", switch)
        model, step = trainer(workload)
        losses = [step(*batch) for batch in batches(workload, 19)]
        outcomes.append([*losses, *model.state_dict().values()])
    for compiled, plain in zip(*outcomes, strict=True):
        assert_close(compiled, plain, 1e-4, 1e-5)


@for_models
def test_a_new_batch_size_compiles_no_kernel(workload, monkeypatch):
    monkeypatch.setattr(loader, "_addresses", Asked(loader._addresses))
    step, needed = trainer(workload)[1], []
    for size in (19, 8, 64, 300):
        step(*batches(workload, size)[0])
        needed.append(set(loader._addresses.sources))
    assert step.traces == 1
    assert needed[-1] == needed[0]


class Asked(dict):
    """Notes each kernel that is asked for, even one that an earlier test compiled."""

    def __init__(self, known):
        super().__init__(known)
        self.known, self.sources = known, set()

    def __getitem__(self, source):
        self.sources.add(source)
        return self.known.setdefault(source, super().__getitem__(source))


@for_models
def test_any_thread_count_gives_the_same_bits(workload):
    before, states = nn.get_num_threads(), []
    for count in (1, 3, before):
        nn.set_num_threads(count)
        model, step = trainer(workload)
        for batch in batches(workload, 64):
            step(*batch)
        states.append(fingerprint(model))
    assert states[0] == states[1] == states[2]


def peak_of(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_is_flat_over_ten_thousand_steps():
    step, batch = trainer(MODELS["mlp"])[1], batches(MODELS["mlp"], 19)[0]
    step(*batch)
    assert peak_of(lambda: sum(step(*batch).size for _ in range(10_000))) < 10_000


@pytest.mark.parametrize("causal", [False, True])
def test_the_memory_of_attention_grows_linearly(causal):
    def gradient(x):
        return nn.grad(F.scaled_dot_product_attention(x, x, x, is_causal=causal).sum(), x)

    def arena(length):
        compiled = nn.compile(gradient)
        compiled(nn.tensor(np.ones((2, length, 16), "float32"), requires_grad=True))
        return compiled._latest[1].plan._arena_bytes

    assert arena(4096) < 5 * arena(1024)  # the whole matrix of scores would make it 16
