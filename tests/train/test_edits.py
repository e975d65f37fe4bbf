"""A finished run is returned only to the program that made it, however that is spelled."""

import random
import shutil
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from nnkit import functional as F
from nnkit.train import Batches
from tests.helpers import assert_same_weights, fingerprint
from tests.train.runs import data, files, fit, loss, network

PROGRAM = """
import dataclasses, functools, os, types
import numpy as np
import nnkit as nn
from nnkit import functional as F
from nnkit.optim import schedules
from tests.train.runs import data

GAIN, TABLE, WEIGHTS = 1.0, {"shift": 0.0}, np.array([1.0, 1.0, 1.0])
options = types.SimpleNamespace(smoothing=0.0, unused=1)

class Mixin:
    factor = 1

class Net(Mixin, nn.Module):
    scale = 1
    temperature = nn.Scalar(float, 1.0)

    def __init__(self):
        self.first, self.second = nn.Linear(4, 8), nn.Linear(8, 3)
        self.gate = nn.Parameter((8,), nn.init.Normal(std=0.5))
        self.zero = nn.Parameter((8,), nn.init.zeros)
        self.dropout, self._private = nn.Dropout(0.25), 1.0
        self.table = nn.Buffer.of([1.0], persistent=False)

    @property
    def slope(self):
        return 0.01

    def hidden(self, x):
        h = F.leaky_relu(self.first(x), self.slope) * self.gate
        return h + self.zero * h.sin()

    def forward(self, x):
        import edited_config
        h = self.dropout(self.hidden(x * edited_config.gain)) * self.scale * self.factor
        return self.second(h) * self._private * self.table / self.temperature

@functools.cache
def cached():
    return 1.0

def loss(model, x, y, power=1):
    scores = model(F.dropout(nn.tensor(x), 0.1) + TABLE["shift"]) * GAIN * cached()
    scores = scores * float(os.environ.get("NNKIT_TEST_GAIN", 1))
    return F.cross_entropy(scores, y, WEIGHTS, label_smoothing=options.smoothing) ** power

def margin(model, x, y):
    return model(x).max(axis=1).mean()

@dataclasses.dataclass(frozen=True)
class Sign(nn.optim.Rule):
    def state(self):
        return ()

    def update(self, weight, gradient, state, lr, step):
        return weight - lr * gradient.sign(), {}

nn.seed(0)
model = Net().build(seed=0)
rate = schedules.multi_step(0.5, [2])
optimizer = nn.optim.SGD([model.first, model.second, model.zero], lr=rate, momentum=0.5,
    groups={"*.bias": {"lr_scale": 2}})
other = nn.optim.Optimizer(model.gate, Sign(), lr=0.01)
run = nn.train.fit(model, [optimizer, other], loss,
    nn.train.Batches(*data(12), batch_size=4, shuffle=True, seed=0), 2,
    nn.train.Batches(*data(8, seed=1), batch_size=8), FOLDER,
    metrics={"margin": margin}, ema=0.5, accumulate=1, progress=False, compile=False)
"""

CODE, RATE, SETTINGS = "the loss or the model's code;", "learning rate;", "optimizer's settings;"
BUILD, FIT = "model = Net().build(seed=0)", "run = nn.train.fit("

EDITS = {
    "a class attribute": ("scale = 1", "scale = 3", CODE),
    "a mixin's attribute": ("factor = 1", "factor = 3", CODE),
    "a private attribute": ("Dropout(0.25), 1.0", "Dropout(0.25), 1.001", CODE),
    "a property": ("return 0.01", "return 0.02", CODE),
    "a helper method": ("F.leaky_relu(self.first(x), self.slope)", "F.gelu(self.first(x))", CODE),
    "a branch that starts at zero": ("h.sin()", "h.cos()", CODE),
    "a cut gradient": ("* self.gate\n", "* (self.gate.detach() + 0 * self.gate)\n", CODE),
    "what only trained weights show": ("self.zero *", "self.zero.clip(-1e-3, 1e-3) *", CODE),
    "what only eval mode shows": ("* self._private", "* (2 - self.training)", CODE),
    "a buffer that is not saved": ("Buffer.of([1.0]", "Buffer.of([2.0]", CODE),
    "an import inside": (FIT, f"import edited_config; edited_config.gain = 2\n{FIT}", CODE),
    "a patched method": (
        FIT,
        f"Net.hidden = lambda self, x: self.first(x) * self.gate\n{FIT}",
        CODE,
    ),
    "a part in eval mode": (FIT, f"model.dropout.eval()\n{FIT}", CODE),
    "a global": ("WEIGHTS = 1.0,", "WEIGHTS = 1.01,", CODE),
    "a dict's entry": ('"shift": 0.0', '"shift": 0.1', CODE),
    "an array": ("[1.0, 1.0, 1.0]", "[1.0, 1.0, 2.0]", CODE),
    "an option": ("smoothing=0.0", "smoothing=0.1", CODE),
    "a default argument": ("power=1", "power=2", CODE),
    "a cached function": ("return 1.0", "return 2.0", CODE),
    "the environment": (FIT, f"os.environ['NNKIT_TEST_GAIN'] = '2'\n{FIT}", CODE),
    "augmentation": ("(x), 0.1)", "(x), 0.3)", CODE),
    "a small penalty": ("** power", "** power + 1e-5 * model.gate.square().sum()", CODE),
    "a count": ("** power", "** power, (y > 0).sum()", CODE),
    "a metric's code": ("max(axis=1)", "min(axis=1)", "in the metrics;"),
    "a metric's name": ('{"margin"', '{"gap"', "in the metrics;"),
    "the goal": ("ema=0.5", "ema=0.5, maximize='margin'", "in the goal;"),
    "a rate": ("lr=0.01", "lr=0.02", RATE),
    "an assigned rate": (FIT, f"other.lr = 0.02\n{FIT}", RATE),
    "a rate assigned over a schedule": (FIT, f"optimizer.lr = 0.5\n{FIT}", RATE),
    "an assigned schedule": (FIT, f"other.lr = lambda step: 0.01 / (step + 1)\n{FIT}", RATE),
    "a milestone": ("[2])", "[5])", RATE),
    "momentum": ("momentum=0.5", "momentum=0.6", SETTINGS),
    "no momentum": ("momentum=0.5", "momentum=0", SETTINGS),
    "weight decay": ("momentum=0.5", "momentum=0.5, weight_decay=1e-9", SETTINGS),
    "an assigned clip_norm": (FIT, f"optimizer.clip_norm = 1\n{FIT}", SETTINGS),
    "a group's setting": ('"lr_scale": 2', '"lr_scale": 3', SETTINGS),
    "a group's pattern": ('"*.bias"', '"*.weight"', SETTINGS),
    "a group's schedule": ('"lr_scale": 2', '"lr_scale": 2, "lr": lambda n: n / 9', SETTINGS),
    "a rule's code": ("gradient.sign()", "gradient.tanh()", SETTINGS),
    "what is trained": (", model.zero]", "]", SETTINGS),
    "what is frozen": (FIT, f"model.freeze('first')\n{FIT}", "the frozen parameters;"),
    "the batch size": ("batch_size=4", "batch_size=6", "in the batch size;"),
    "accumulation": ("accumulate=1", "accumulate=3", "in the batch size;"),
    "the decay": ("ema=0.5", "ema=0.6", "the EMA's decay;"),
    "the data": ("data(12)", "data(12, seed=2)", "training column 0"),
    "the build's seed": ("build(seed=0)", "build(seed=1)", "started from another 'model.first"),
    "a reset": (BUILD, f"{BUILD}.reset(seed=1)", "started from another"),
    "the global seed": ("nn.seed(0)", "nn.seed(1)", "started from another 'nn.seed'"),
    "a reset rule": ("std=0.5", "std=0.4", "started from another 'model.gate'"),
    "a scalar": (FIT, f"model.temperature = 2.0\n{FIT}", "another 'model.temperature'"),
    "loaded weights": (BUILD, f"{BUILD}.load_state_dict(Net().build(1).state_dict())", "started"),
}

HARMLESS = {
    "nothing": ("", ""),
    "comments": ("    scores = model(", "    'Explained.'\n\n    # Why.\n    scores = model("),
    "a renamed variable": ("scores", "logits"),
    "a renamed method": ("hidden", "features"),
    "another order": ("* GAIN * cached()", "* (cached() * GAIN)"),
    "other rounding": ("* GAIN", "/ 3 * GAIN * 3"),
    "a wrapper": ("other], loss", "other], lambda *given: loss(*given)"),
    "a print": ("    return F.cross", "    print(x.shape)\n    return F.cross"),
    "an unused option": ("unused=1", "unused=2"),
    "an unused method": ("    @property", "    def spare(self): ...\n    @property"),
    "recomputation": ("self.hidden(x", "nn.recompute(self.hidden)(x"),
    "compiling": ("compile=False", "compile=True"),
    "the same rate, assigned": ("lr=0.01)", "lr=1); other.lr = 0.01"),
    "the same schedule": ("schedules.multi_step(0.5, [2])", "lambda n: 0.5 if n < 2 else 0.05"),
    "the same groups": ('"*.bias": {', '"0.bias": {"lr_scale": 2}, "1.bias": {'),
    "a default, spelled out": ("momentum=0.5", "momentum=0.5, weight_decay=0"),
    "bookkeeping": ("ema=0.5", "ema=0.5, keep=5, log_every=1, save_every=1, patience=9"),
    "a callback": ("ema=0.5", "ema=0.5, callback=print"),
    "fewer epochs": ("seed=0), 2", "seed=0), 1"),
    "reading ahead": ("batch_size=4", "batch_size=4, prefetch=2"),
    "no seed": (
        "nn.seed(0)\n" + BUILD,
        "nn.rng._write(nn.rng.placeholder())\nmodel = Net().build()",
    ),
    "the same weights, loaded": (
        BUILD,
        "model = Net().load_state_dict(Net().build(0).state_dict())",
    ),
    "the run's own weights": (BUILD, "model = Net().load(FOLDER / 'best.safetensors')"),
}


def execute(folder, old="", new="", names=None):
    assert old in PROGRAM
    config = ModuleType("edited_config")
    config.gain = 1
    names = {} if names is None else names
    names |= {"FOLDER": folder, "__name__": __name__}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, config.__name__, config)
        patch.setenv("NNKIT_TEST_GAIN", "1")
        exec(PROGRAM.replace(old, new), names)
    return names


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return execute(tmp_path_factory.mktemp("finished"))


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_refused(name, finished):
    old, new, message = EDITS[name]
    before = files(finished["FOLDER"])
    with pytest.raises(errors.CheckpointError, match=f"holds another run: .*{message}"):
        execute(finished["FOLDER"], old, new)
    assert files(finished["FOLDER"]) == before


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_edit_gets_the_run(name, finished):
    before = files(finished["FOLDER"])
    again = execute(finished["FOLDER"], *HARMLESS[name])
    assert again["run"].history == finished["run"].history
    assert fingerprint(again["model"]) == fingerprint(finished["model"])
    assert files(finished["FOLDER"]) == before


@pytest.mark.parametrize("name", ["a class attribute", "an assigned rate", "the build's seed"])
def test_the_advice_for_an_edit(name, finished, tmp_path, monkeypatch):
    edit, names = EDITS[name][:2], {}
    with pytest.raises(errors.CheckpointError, match="folder of its own, or pass epochs=0"):
        execute(finished["FOLDER"], *edit, names)
    own = execute(tmp_path, *edit)
    assert own["run"].epoch == 2
    assert own["run"].history != finished["run"].history
    assert names["optimizer"].steps == 0
    assert_same_weights(names["model"], names["Net"]().build(int("seed" in name)), rtol=0, atol=0)
    monkeypatch.setitem(globals(), "PROGRAM", PROGRAM.replace("seed=0), 2", "seed=0), 0"))
    assert fingerprint(execute(finished["FOLDER"], *edit)["model"]) == fingerprint(
        finished["model"]
    )


def quick(folder, model=None, epochs=1, **options):
    return fit(model, epochs=epochs, folder=folder, compile=False, **options)


def test_the_probe_disturbs_nothing(tmp_path):
    def noisy(model, x, y):
        return loss(model, F.dropout(x + np.random.rand() + random.random(), 0.1), y)

    def state_after(folder):
        nn.seed(0), random.seed(1), np.random.seed(2)
        model = network(nn.BatchNorm1d(8), nn.Dropout()).build()
        _, run = quick(folder, model, loss=noisy, ema=0.5)
        return fingerprint([model, run.ema, nn.rng]), random.random(), np.random.rand()

    assert state_after(tmp_path) == state_after(None)
    state_after(tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16"])
def test_last_bits_do_not_count_and_edits_do(dtype, tmp_path):
    """Another order of a product's terms stands for another processor."""

    def attempt(order, factor=1):
        def deep(model, x, y):
            x = nn.tensor(x, dtype)
            for layer in model[:-1]:
                x = F.relu(F.layer_norm(x[:, ::order] @ layer.weight.T[::order] + layer.bias, 32))
            return loss(model[-1], x * factor, y)

        layers = [nn.Linear(4, 32), *(nn.Linear(32, 32) for _ in range(5)), nn.Linear(32, 3)]
        model = nn.Sequential(*layers).to(dtype).build(seed=0)
        return quick(tmp_path, model, loss=deep, batches=Batches(*data(64), batch_size=64))

    attempt(1), attempt(-1)
    with pytest.raises(errors.CheckpointError, match=CODE):
        attempt(-1, 1.1 if "16" in dtype else 1.001)


def test_a_program_with_no_seed_resumes(tmp_path):
    def program(epochs):
        generator = np.random.default_rng()
        nn.rng._write(nn.rng.placeholder())  # as in a new process
        model = network(nn.Dropout()).build()
        model[0].bias.assign(generator.normal(size=8))
        options = {"loss": lambda model, x, y: loss(model, x + generator.normal(), y)}
        quick(tmp_path / "first", model, **options)
        batches = Batches(*data(), batch_size=4, shuffle=True)
        return quick(tmp_path / "second", model, epochs, batches=batches, **options)[1].step

    assert [program(1), program(1), program(2), program(2)] == [6, 6, 12, 12]


def test_a_build_from_the_global_seed(tmp_path):
    def program(seed):
        nn.seed(seed)
        return quick(tmp_path, network().build())[1].history

    assert program(0) == program(0) == quick(tmp_path, network().build())[1].history
    with pytest.raises(errors.CheckpointError, match=r"started from another 'model\.0\.weight'"):
        program(1)


@pytest.mark.parametrize("epochs", [1, 2])
def test_a_run_knows_the_file_that_it_started_from(epochs, tmp_path):
    def fine_tune(base_seed, epochs):
        network().build(base_seed).save(tmp_path / "base.safetensors")
        model = network().load(tmp_path / "base.safetensors", skip="2")
        return quick(tmp_path, model, epochs)[1].epoch

    assert fine_tune(0, 1) == 1
    with pytest.raises(errors.CheckpointError, match=r"started from another 'model\.0\.weight'"):
        fine_tune(1, epochs)
    assert fine_tune(0, epochs) == epochs


def test_a_run_that_follows_another_knows_it(tmp_path):
    def program(epochs):
        model, _ = quick(tmp_path / "first", epochs=epochs)
        quick(tmp_path / "second", model)

    program(1), program(1)
    with pytest.raises(errors.CheckpointError, match="second holds another run: it started"):
        program(2)


def test_a_callback_may_change_what_the_loss_and_the_schedule_read(tmp_path):
    def program(first):
        now = {"factor": first}
        model = network().build(seed=0)
        options = {
            "optimizer": nn.optim.SGD(model, lr=lambda step: 0.1 / now["factor"] ** 2),
            "loss": lambda *given: loss(*given) * now["factor"],
            "callback": lambda run: now.update(factor=run.step),
        }
        return quick(tmp_path, model, **options)[1].history

    assert program(1) == program(1)
    with pytest.raises(errors.CheckpointError, match=f"the learning rate and {CODE}"):
        program(2)


def test_a_metric_may_fail_before_the_run_and_a_loss_after_it(tmp_path):
    def program():
        batches = Batches(*data(), batch_size=4)
        options = {
            "loss": lambda m, x, y: loss(m, x, y) * [1, 0.5][batches.epoch * m.training],
            "metrics": {"it": lambda *_: 1 / batches.epoch},
            "validation": Batches(*data(), batch_size=23),
        }
        return [x["it"] for x in quick(tmp_path, None, 2, batches=batches, **options)[1].history]

    assert program() == program() == [1, 0.5]


def test_each_stage_of_a_program_is_known(tmp_path):
    def program(*factors):
        model = network().build(seed=0)
        optimizer = nn.optim.SGD(model, lr=0.1)
        for epochs, factor in enumerate(factors, 1):
            options = {"loss": lambda *given, factor=factor: loss(*given) * factor}
            quick(tmp_path, model, epochs, optimizer=optimizer, **options)

    program(1, 2), program(1, 2)
    for factors in [(3, 2), (1, 3)]:
        with pytest.raises(errors.CheckpointError, match=CODE):
            program(*factors)


def test_a_rate_that_is_assigned_after_the_end_needs_more_epochs(tmp_path):
    model = network().build(seed=0)
    optimizer = nn.optim.SGD(model, lr=0.1)
    quick(tmp_path, model, optimizer=optimizer), quick(tmp_path, model, optimizer=optimizer)
    optimizer.lr = 0.2
    with pytest.raises(errors.CheckpointError, match=RATE):
        quick(tmp_path, model, optimizer=optimizer)
    assert quick(tmp_path, model, 2, optimizer=optimizer)[1].metrics["lr"] == 0.2


def test_a_rate_that_a_new_program_assigns_holds(tmp_path):
    for epochs, rate in [(1, 0.2), (2, 0.3)]:
        model = network().build(seed=0)
        optimizer = nn.optim.SGD(model, lr=0.1)
        optimizer.lr = rate
        _, run = quick(tmp_path, model, epochs, optimizer=optimizer)
    assert [record["lr"] for record in run.history] == [0.2, 0.3]


def test_an_edit_is_seen_through_data_that_is_augmented_at_random(tmp_path):
    class Noisy(list):
        def __getitem__(self, position):
            return super().__getitem__(position) + np.random.default_rng().normal()

    def program(factor):
        x, y = data()
        options = {"loss": lambda *given: loss(*given) * factor}
        quick(tmp_path, batches=Batches(Noisy(x), y, batch_size=8), **options)

    program(1), program(1)
    with pytest.raises(errors.CheckpointError, match=CODE):
        program(2)


def test_the_probe_file_may_be_deleted(tmp_path):
    quick(tmp_path)
    path = tmp_path / "probe.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(errors.CheckpointError, match="delete it, and the run resumes without it"):
        quick(tmp_path)
    path.unlink()
    with pytest.raises(errors.CheckpointError, match=CODE):
        quick(tmp_path, loss=lambda *given: loss(*given) * 2)
    for epochs in (1, 2, 2):
        assert fingerprint(quick(tmp_path, epochs=epochs)[0]) == fingerprint(
            quick(None, None, epochs)[0]
        )


OLDER = Path(__file__).with_name("older_run")


def older_program(folder, epochs, lr=0.1, **options):
    """`OLDER` is what nnkit 0.1.0 left of this, with `epochs=2` and a `stop` at step 8 or none."""
    model = network().build(seed=0)
    x = np.arange(92, dtype="float32").reshape(23, 4) % 7 / 4
    batches = Batches(x, np.arange(23) % 3, batch_size=4)
    optimizer = nn.optim.SGD(model, lr=lr, momentum=0.5)
    options |= {"validation": Batches(x, np.arange(23) % 3, batch_size=9), "keep": 1}
    return quick(folder, model, epochs, batches=batches, optimizer=optimizer, ema=0.5, **options)


@pytest.mark.parametrize("name", ["finished", "stopped"])
def test_an_older_folder_resumes(name, tmp_path):
    shutil.copytree(OLDER / name, tmp_path, dirs_exist_ok=True)
    for epochs in (2, 3, 3):
        (model, run), (expected, whole) = (older_program(x, epochs) for x in (tmp_path, None))
        assert_same_weights(model, expected)
        assert run.history == [pytest.approx(record) for record in whole.history]
    with pytest.raises(errors.CheckpointError, match=CODE):
        older_program(tmp_path, 3, loss=lambda *given: loss(*given) * 2)


def test_an_older_folder_knows_its_plain_settings(tmp_path):
    shutil.copytree(OLDER / "finished", tmp_path, dirs_exist_ok=True)
    for options, message in [({"lr": 0.2}, RATE), ({"accumulate": 2}, "the batch size;")]:
        with pytest.raises(errors.CheckpointError, match=message):
            older_program(tmp_path, 2, **options)
    assert files(tmp_path) == files(OLDER / "finished")
