"""A compiled function is never stale, and does not trace again without cause."""

import dataclasses
import functools
import gc
import itertools
import random
import signal
import site
import sys
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from nnkit.core.tracing import Trace
from tests.helpers import Classifier, Holder, assert_close, assert_equal, batch, training_step

GAIN = 1.0


def helper(x):
    return x * GAIN


class ReadsGlobal(nn.Module):
    def forward(self, x):
        return x * GAIN


class Scale(nn.Module):
    factor = nn.Scalar(float, default=1.0)
    shared = 1.0

    def __init__(self):
        self.plain, self.table, self.config = 1.0, {"a": [1.0]}, types.SimpleNamespace(a=1.0)

    def forward(self, x):
        return x * self.factor * self.plain * self.shared * self.table["a"][0] * self.config.a


@dataclasses.dataclass(slots=True)
class Config:
    alpha: float = 1.0
    epoch: int = 0

    @property
    def doubled(self):
        return 2 * self.alpha

    def scale(self, x):
        return x * self.alpha


def assert_follows(function, change, *arguments):
    compiled, x = nn.compile(function), nn.ones(2)
    before = compiled(x, *arguments)
    assert_equal(compiled(x, *arguments), before)
    assert compiled.traces == 1
    change()
    after = compiled(x, *arguments)
    assert_equal(after, function(x, *arguments))
    assert (after != before).all()
    return compiled


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * GAIN,
        lambda x: helper(x),
        lambda x: sum(x * GAIN for _ in range(1)),
        nn.no_grad()(helper),
        nn.Sequential(ReadsGlobal()),
        nn.Sequential(helper),
        functools.partial(lambda f, x: f(x), helper),
        nn.compile(helper),
    ],
)
def test_globals(function, monkeypatch):
    assert_follows(function, lambda: monkeypatch.setitem(globals(), "GAIN", 3.0))


@pytest.mark.parametrize(
    "use",
    [
        lambda config: lambda x: x * config.alpha,
        lambda config: lambda x: x * config.doubled,
        lambda config: lambda x: config.scale(x),
        lambda config: config.scale,
        lambda config: lambda x: Config.scale(config, x),
        lambda config: lambda x, default=config: x * default.alpha,
        lambda config: lambda x: x * dataclasses.asdict(config)["alpha"],
        lambda config: lambda x: x * next(each.alpha for each in [config]),
    ],
)
def test_attributes_of_captured_objects(use):
    config = Config()
    assert_follows(use(config), lambda: setattr(config, "alpha", 3.0))


@pytest.mark.parametrize(
    "use",
    [
        lambda table: lambda x: x * table["alpha"],
        lambda table: lambda x: x * table.get("alpha"),
        lambda table: lambda x: x * sum(table.values()),
        lambda table: lambda x, key="alpha": x * table[key],
    ],
)
def test_items_of_captured_dicts(use):
    table = {"alpha": 1.0}
    assert_follows(use(table), lambda: table.update(alpha=3.0))


def test_captured_arrays_and_tensors():
    array, tensor = np.ones(2), nn.ones(2)

    def rebind():
        nonlocal tensor
        tensor = tensor * 2

    assert_follows(lambda x: x * np.sqrt(array), lambda: array.fill(4))
    compiled = assert_follows(lambda x: x * tensor, rebind)
    assert "a change in tensor" in compiled.explain()


@pytest.mark.parametrize(
    "change",
    [
        lambda model, _: setattr(model[0], "factor", 3.0),
        lambda model, _: setattr(model[0], "plain", 3.0),
        lambda model, _: model[0].table["a"].insert(0, 3.0),
        lambda model, _: setattr(model[0].config, "a", 3.0),
        lambda model, _: model.append(nn.Tanh()),
        lambda model, monkeypatch: monkeypatch.setattr(Scale, "shared", 3.0),
    ],
)
@pytest.mark.parametrize("passed", [False, True])
def test_attributes_and_containers_of_modules(change, passed, monkeypatch):
    model = nn.Sequential(Scale())
    function, arguments = (lambda x, m: m(x), [model]) if passed else (model, [])
    assert_follows(function, lambda: change(model, monkeypatch), *arguments)


def test_what_is_not_read_causes_no_trace():
    config, table, data = Config(), {"alpha": 1.0, "epoch": 0}, np.zeros(4)
    compiled = nn.compile(lambda x: config.scale(x) * table["alpha"] / len(data))
    for epoch in range(3):
        config.epoch = table["epoch"] = data[0] = epoch
        config.alpha = float("1")
        nn.Linear(1, 1).build().eval()
        compiled(nn.ones(1))
    assert compiled.traces == 1


def test_fields_rates_and_modes_cause_no_more_traces_than_needed():
    model = Classifier().build(0)
    optimizer = nn.optim.AdamW(model, lambda step: 1e-3 / (1 + step))
    step = nn.compile(training_step(model, optimizer))
    for number in range(1000):
        step(*batch(number % 3))
    for number in range(6):
        optimizer.lr = 0.001 * number
        model.train(number % 2 == 0).load_state_dict(Classifier().build(number).state_dict())
        step(*batch())
    assert (step.traces, optimizer.steps) == (2, 1006)


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        (np.ones(2), np.ones((3, 2)), "x, from an array float64[2] to an array float64[3, 2]"),
        (nn.ones(2), nn.ones(2, "float64"), "to a tensor float64[2] cpu"),
        (1, 1.0, "from 1 to 1.0"),
        (0.0, -0.0, "from 0.0 to -0.0"),
    ],
)
def test_arguments(first, second, reason):
    compiled = nn.compile(lambda x: 1 / nn.tensor(x))
    for argument in (first, second, first, second):
        assert_equal(compiled(argument), 1 / nn.tensor(argument))
    assert compiled.traces == 2
    assert reason in compiled.explain()


def test_gradient_mode_freezing_and_dtype():
    model = nn.Linear(2, 2).build(0)
    compiled, x = nn.compile(model), np.ones(2)
    assert compiled(x).requires_grad
    with nn.no_grad():
        assert not compiled(x).requires_grad
    model.freeze()
    assert not compiled(x).requires_grad
    model.to("float64")
    assert_close(compiled(x), model(x), 1e-12, 0)


def test_tracing_on_every_call_warns_once():
    compiled = nn.compile(lambda x, name: x * len(name))
    with pytest.warns(
        RuntimeWarning, match="argument name keeps changing; pass it in as a"
    ) as seen:
        _ = [compiled(nn.ones(1), str(number)) for number in range(12)]
    assert [warning.filename for warning in seen] == [__file__]


def counting():
    calls = []
    return lambda x: calls.append(0) or x * len(calls)


def logging_module():
    model = Holder(log=[])
    return lambda x: model.log.append(1) or x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + np.random.default_rng().random(1), "np.random"),
        (counting(), r"changes len\(calls\)"),
        (logging_module(), r"changes model\.log"),
        (lambda x: x if x > 0 else -x, "cannot be read"),
        (lambda x: np.exp(x), "cannot be read"),
        (lambda x, b=nn.Buffer.of(1.0): x * float(b), "cannot be read"),  # noqa: B008
        (lambda x, m=nn.ReLU(): setattr(m, "last", x), r"ReLU\.last cannot change"),  # noqa: B008
        (lambda x, m=nn.ReLU(): m.eval(), "training cannot change"),  # noqa: B008
        (lambda x, m=nn.Linear(1, 1): m.build(0), "cannot change"),  # noqa: B008
    ],
)
def test_what_cannot_be_repeated_raises(function, message):
    with pytest.raises(errors.CompileError, match=message):
        nn.compile(function)(nn.ones(1))


def test_a_traced_value_that_escaped_raises_where_it_is_used():
    kept = []
    nn.compile(lambda x: kept.append(x * 2))(nn.ones(1))
    for use in (lambda: kept[0] + 1, kept[0].numpy, lambda: nn.compile(nn.exp)(kept[0])):
        with pytest.raises(errors.CompileError, match="return it from the function"):
            use()


class Trainer:
    def __init__(self):
        self.count, self.log, self.settings = 0, [], {"gain": 2.0, "step": 0}
        self.state, self.loss = nn.State(gain=3.0, step=0), self.double

    def double(self, x):
        return x * 2

    def triple(self, x):
        return x * 3

    def step(self, x):
        self.count += 1
        self.settings["step"] += 1
        self.log.append(None)
        return self.loss(x) * self.settings.get("gain") * self.state.gain


class Derived(Trainer):
    @nn.no_grad()
    def step(self, x):
        return super().step(x)


@pytest.mark.parametrize("kind", [Trainer, Derived])
def test_a_trainers_bookkeeping_causes_no_trace_but_a_new_method_does(kind):
    trainer = kind()
    compiled = nn.compile(trainer.step)
    for number in range(3):
        assert_equal(compiled(nn.ones(1)), [12])
        trainer.count = trainer.settings["step"] = trainer.state.step = number
        trainer.log.append(number)
    assert compiled.traces == 1
    trainer.loss = trainer.triple
    assert_equal(compiled(nn.ones(1)), [18])


def test_patched_classes_and_code(monkeypatch):
    def tripled(self, x):
        return x * 3

    model = nn.Sequential(ReadsGlobal())
    assert_follows(model, lambda: monkeypatch.setattr(ReadsGlobal, "forward", tripled))
    code = (lambda x: x * 5).__code__
    assert_follows(lambda x: helper(x), lambda: monkeypatch.setattr(helper, "__code__", code))


def test_a_configuration_among_the_arguments():
    config = Config()
    assert_follows(lambda x, c: c.scale(x), lambda: setattr(config, "alpha", 3.0), config)


def test_a_module_imported_inside_the_function(monkeypatch):
    settings = types.ModuleType("settings")
    settings.gain = 1.0
    monkeypatch.setitem(sys.modules, "settings", settings)

    def function(x):
        from settings import gain

        return x * gain

    assert_follows(function, lambda: setattr(settings, "gain", 3.0))


def test_state_that_the_function_both_changes_and_uses_raises():
    calls = 0

    def every_fourth(x):
        nonlocal calls
        calls += 1
        return -x if calls % 4 == 0 else x

    def rarely(x):
        return -x if np.random.rand() < 1e-9 else x

    for function, culprit in [(every_fourth, "calls"), (rarely, "the random state of np.random")]:
        with pytest.raises(errors.CompileError, match=f"changes {culprit}"):
            nn.compile(function)(nn.ones(1))


def test_a_discarded_model_is_freed_with_its_traces():
    apply, models = nn.compile(lambda model, x: model(x)), []
    for _ in range(3):
        model = nn.Linear(1, 1).build(0)
        apply(model, nn.ones(1))
        models.append(weakref.ref(model))
    gc.collect()
    assert [reference() for reference in models] == [None, None, model]


@pytest.mark.parametrize("base", [object, int, float, str, np.float64, type(Path())])
def test_objects_of_a_users_class_are_not_known_by_their_repr(base):
    class Run(base):
        def __fspath__(self):
            return "runs"

        def __repr__(self):
            return "Run()"

    first, second = Run(), Run()
    first.gain, second.gain = 2.0, 3.0
    compiled = nn.compile(lambda x, run: x * run.gain)
    assert [compiled(nn.ones(1), run).item() for run in (first, second)] == [2.0, 3.0]


@pytest.mark.parametrize(
    "make", [Path, str.encode, len, np.dtype, lambda text: np.float32(len(text)), str.upper]
)
def test_equal_plain_values_share_a_trace(make):
    compiled = nn.compile(lambda x, setting: x + 1)
    for _ in range(2):
        compiled(nn.ones(1), make("float32"))
    assert compiled.traces == 1


@pytest.mark.parametrize("owner", ["instance", "class"])
def test_the_attributes_of_a_custom_rule(owner):
    class Setting(nn.optim.Rule):
        gain = 1.0

        def state(self):
            return ()

        def update(self, weight, gradient, state, lr, step):
            return 0 * weight + self.gain, {}

    rule, model = Setting(), Holder(w=nn.Parameter.of(0.0))
    optimizer = nn.optim.Optimizer(model, rule, 1.0)
    assert_follows(
        lambda x: optimizer.step(model.w.backward()) or x * model.w,
        lambda: setattr(rule if owner == "instance" else Setting, "gain", 3.0),
    )


@pytest.mark.parametrize("base", ["object", "nn.Module"])
@pytest.mark.parametrize(
    ("folder", "name"), [(site.getsitepackages()[0], "installed"), ("project", "_fractions")]
)
def test_a_users_module_is_guarded_whatever_its_place_and_name(folder, name, base, monkeypatch):
    module = types.ModuleType(name)
    module.__file__, module.nn, module.gain = str(Path(folder, f"{name}.py")), nn, 1.0
    monkeypatch.setitem(sys.modules, name, module)
    source = f"class Scale({base}):\n shape = (2,)\n def __call__(self, x): return x * gain"
    exec(compile(source, module.__file__, "exec"), vars(module))
    assert_follows(module.Scale(), lambda: setattr(module, "gain", 3.0))


def test_a_trace_from_another_thread_is_guarded(monkeypatch):
    compiled = nn.compile(helper)
    with ThreadPoolExecutor(1) as pool:
        assert_equal(pool.submit(compiled, nn.ones(1)).result(), [1])
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert_equal(compiled(nn.ones(1)), [3])


def test_a_trainer_that_is_passed_to_a_helper_is_guarded_by_what_that_reads():
    def scaled(x, config):
        alias = config
        return x * alias.alpha

    config = Config()
    compiled = assert_follows(lambda x: scaled(x, config), lambda: setattr(config, "alpha", 3.0))
    config.epoch = 1
    compiled(nn.ones(2))
    assert compiled.traces == 2


def test_a_table_of_types_raises_for_an_array():
    scales = {np.ndarray: 255}
    with pytest.raises(errors.CompileError, match=r"write isinstance\(x, np.ndarray\)"):
        nn.compile(lambda x: x / scales.get(type(x), 1))(np.ones(1))


def test_a_schedule_never_reads_a_stale_buffer():
    rate, model = nn.Buffer.of(0.0), Holder(w=nn.Parameter.of(0.0))
    optimizer = nn.optim.SGD(model, lambda _: float(rate))
    with pytest.raises(errors.CompileError, match="cannot read a field"):
        nn.compile(lambda: rate.assign(rate + 1) or optimizer.step(model.w.backward()))()
    step = nn.compile(lambda: optimizer.step(model.w.backward()) or rate.assign(rate + 1))
    assert [step() or float(model.w) for _ in range(3)] == [0, -1, -3]


def test_an_error_names_the_line_at_fault():
    def function(x):
        y = x * 2
        return y * time.time()

    line = function.__code__.co_firstlineno + 2
    with pytest.raises(errors.CompileError, match=f"test_guards.py, line {line}: .* time.time"):
        nn.compile(function)(nn.ones(1))


def test_each_remedy_gives_the_plain_results(tmp_path):
    def refusal(function):
        with pytest.raises(errors.CompileError) as caught:
            nn.compile(function)(nn.ones(()))
        return str(caught.value)

    counter, counts, path = itertools.count(), {"calls": 0}, tmp_path / "gain"
    scaled = nn.compile(lambda x, gain: x * gain)
    assert "take the item outside" in refusal(lambda x: x * next(counter))
    assert np.diff([scaled(1, nn.tensor(next(counter))).item() for _ in range(3)]).tolist() == [
        1,
        1,
    ]

    path.write_text("2")
    assert "pass the result as a tensor" in refusal(lambda x: x * int(path.read_text()))
    for text in "23":
        path.write_text(text)
        assert scaled(1, nn.tensor(int(path.read_text()))).item() == int(text)

    assert "in a Buffer" in refusal(lambda x: counts.update(calls=counts["calls"] + 1))
    calls = nn.Buffer.of(0)
    counting = nn.compile(lambda: calls.assign(calls + 1) or calls >= 2)
    assert [counting().item() for _ in range(3)] == [False, True, True]

    assert "draw with nn.random" in refusal(lambda x: x * (random.random() > 0.5))
    draws = []
    for wrap in (nn.compile, lambda function: function):
        nn.seed(0)
        draw = wrap(lambda: nn.random.uniform(()) > 0.5)
        draws.append([draw().item() for _ in range(20)])
    assert draws[0] == draws[1]
    assert set(draws[0]) == {False, True}


def test_a_signal_handler_is_no_part_of_the_function(monkeypatch):
    def interrupted(trace, *arguments, add=Trace.add, **options):
        signal.raise_signal(signal.SIGINT)
        return add(trace, *arguments, **options)

    # It stands for a moment inside nnkit, so it gets nnkit's name.
    inside = types.FunctionType(interrupted.__code__, {"__name__": "nnkit", "signal": signal})
    inside.__kwdefaults__ = interrupted.__kwdefaults__
    monkeypatch.setattr(Trace, "add", inside)
    times = []
    previous = signal.signal(signal.SIGINT, lambda *_: times.append(time.time()))
    try:
        assert_equal(nn.compile(lambda x: x + 1)(nn.ones(1)), [2])
    finally:
        signal.signal(signal.SIGINT, previous)
    assert times


def test_a_tracer_sees_the_function_and_stays_installed():
    def function(x):
        return x + 1

    def tracer(frame, event, argument):
        seen.append(frame.f_code)

    seen, previous = [], sys.gettrace()
    sys.settrace(tracer)
    try:
        nn.compile(function)(nn.ones(1))
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(previous)
    assert function.__code__ in seen


def test_a_function_that_a_debugger_stops_in_runs_uncompiled(monkeypatch):
    monkeypatch.setattr(sys, "breakpointhook", lambda: sys.settrace(None))
    compiled = assert_follows(
        lambda x: breakpoint() or x * GAIN, lambda: monkeypatch.setitem(globals(), "GAIN", 3.0)
    )
    assert "a debugger stopped in it" in compiled.explain()
