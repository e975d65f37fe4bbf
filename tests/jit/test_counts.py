"""Step counts, rates and decays are read at each call, however deep the graph."""

import copy
import sys

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from nnkit.graph import primitives
from nnkit.graph.ir import Node, constant, evaluate
from tests.helpers import Holder, assert_close


def trainer(lr=lambda step: 1 / (1 + step)):
    model = Holder(w=nn.Parameter.of(0.0))
    return model, nn.optim.SGD(model, lr)


def test_a_warm_up_factor_on_the_loss(mode):
    model, optimizer = trainer(1.0)

    @mode
    def step():
        loss = -model.w * nn.minimum(1, (optimizer.steps + 1) / 100)
        optimizer.step(loss.backward())
        return loss

    assert {step().dtype.name for _ in range(110)} == {"float32"}
    assert_close(model.w, 50.5 + 10)
    assert getattr(step, "traces", 1) == 1


def test_counts_and_rates_act_as_pythons_numbers():
    def run(wrap):
        model, optimizer = trainer()

        @wrap
        def step(x):
            before = optimizer.lr
            optimizer.step(model.w.backward())
            n = optimizer.steps
            numbers = before, optimizer.lr, optimizer.skipped, n // 2, 0.5**n, n > 2, (n > 1) + True
            return numbers, [x * n, x * before, nn.tensor(before), nn.ones(1, "int8") * n]

        results = [step(np.ones(1, "float32")) for _ in range(3)]
        optimizer.lr = 0.25
        results.append(step(np.ones(1, "float32")))
        assert getattr(step, "traces", 1) == 1
        return repr(results)

    assert run(nn.compile) == run(lambda step: step)


def test_a_count_of_zero_is_no_divisor(mode):
    optimizer = trainer()[1]
    with pytest.raises(ZeroDivisionError):
        mode(lambda: 1 / optimizer.steps)()


def test_a_branch_on_a_count_raises():
    optimizer = trainer()[1]
    with pytest.raises(errors.CompileError, match=r"nn\.where"):
        nn.compile(lambda: 2.0 if optimizer.steps < 5 else 1.0)()
    assert float(nn.compile(lambda: nn.where(optimizer.steps < 5, 2.0, 1.0))()) == 2


def warm_decay(count):
    return count / (count + 1)


@pytest.mark.parametrize("way", ["a schedule", "assigned outside", "assigned inside"])
def test_an_ema_whose_decay_changes(way, mode):
    model, optimizer = trainer(1.0)
    ema = nn.EMA(model, warm_decay if way == "a schedule" else 0.5)

    @mode
    def step():
        if way == "assigned inside":
            ema.decay = warm_decay(optimizer.steps)
        optimizer.step((-model.w).backward())
        ema.update()

    for count in range(6):
        if way == "assigned outside":
            ema.decay = warm_decay(count)
        step()
    assert_close(ema.model.w, 3.5)  # the mean of 1 to 6
    assert getattr(step, "traces", 1) == 1


def test_a_scheduled_ema_resumes_and_resets(tmp_path):
    model = trainer()[0]
    ema = nn.EMA(model, warm_decay)
    for _ in range(3):
        ema.update()
    nn.save(ema, tmp_path / "ema.safetensors")
    resumed = nn.EMA(model, warm_decay)
    nn.load(resumed, tmp_path / "ema.safetensors")
    assert resumed.decay == copy.deepcopy(ema).decay == 0.75
    assert nn.visitors.reset(resumed, 0).decay == 0


def test_an_ema_that_was_pickled_with_its_decay_as_an_attribute_opens():
    attributes, slots = nn.EMA(trainer()[0]).__getstate__()
    del attributes["_decay"]
    opened = nn.EMA.__new__(nn.EMA)
    opened.__setstate__(({**attributes, "decay": 0.9}, slots))
    opened.update()
    assert opened.decay == 0.9


def test_a_decay_out_of_range_is_refused(mode):
    model, optimizer = trainer()
    ema = nn.EMA(model, 0.5)
    for mistake in (
        nn.EMA(model, lambda count: 2).update,
        lambda: setattr(ema, "decay", optimizer.steps + 2),
    ):
        with pytest.raises(errors.ArgumentError, match="from 0 to 1"):
            mode(mistake)()
    assert ema.decay == 0.5


def test_a_schedule_never_reads_a_stale_count():
    model, optimizer = trainer(1.0)

    def step(ema):
        optimizer.step((-model.w).backward())
        ema.update()

    with pytest.raises(errors.CompileError, match="use the count that the schedule is passed"):
        nn.compile(step)(nn.EMA(model, lambda _: warm_decay(optimizer.steps)))
    assert optimizer.steps == 0
    nn.compile(step)(ema := nn.EMA(model, lambda count: warm_decay(count + 1)))
    assert float(ema.model.w) == 0.5


def test_600_scheduled_steps_in_one_call():
    model, optimizer = trainer()

    @nn.compile
    def steps():
        for _ in range(600):
            optimizer.step((-model.w).backward())

    for total in (600, 1200):
        steps()
        assert optimizer.steps == total
        assert_close(model.w, sum(1 / (1 + step) for step in range(total)))


def test_a_deep_graph_with_shared_operands_is_evaluated_once():
    node = constant(np.array(1.0))
    for _ in range(2 * sys.getrecursionlimit()):
        node = Node(primitives.maximum, node, node)
    assert evaluate(node, {}) == 1


def test_a_deep_tape_and_a_long_chain_of_views_compile():
    depth = sys.getrecursionlimit() + 100

    @nn.compile
    def gradient(x):
        y = x
        for _ in range(depth):
            y = y[1:]
        return nn.grad(y.sum(), x), y

    slope, last = gradient(nn.tensor(np.arange(depth + 1.0), requires_grad=True))
    assert (slope.tolist(), last.tolist()) == ([0] * depth + [1], [depth])
