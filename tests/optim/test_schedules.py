import pickle

import pytest

import nnkit as nn
from nnkit import errors
from nnkit.optim import schedules as s
from tests.optim.test_optimizer import pusher, weights


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (s.constant(2), [2, 2]),
        (s.linear(4, 2, 1), [4, 2.5, 1, 1]),
        (s.cosine(4, 3), [4, 3, 1, 0, 0]),
        (s.exponential(4, 0.5), [4, 2, 1]),
        (s.step(4, 2, 0.5), [4, 4, 2, 2, 1]),
        (s.multi_step(8, [3, 1, 3], 0.5), [8, 4, 4, 1, 1]),
        (s.one_cycle(4, 6, 0.5, "linear", 2, 2), [2, 3, 4, 3, 2, 1, 1]),
        (s.one_cycle(4, 4, 0.25, "linear", 2, 2), [4, 3, 2, 1]),  # no time to rise
        (s.warmup(2, s.linear(4, 2)), [2, 4, 4, 2, 0]),
        (s.warmup(0, 3), [3, 3]),
        (s.sequence([1, s.linear(4, 4), 7], [1, 3]), [1, 4, 3, 7, 7]),
    ],
)
def test_rates(schedule, rates):
    for each in (schedule, pickle.loads(pickle.dumps(schedule))):
        assert [each(number) for number in range(len(rates))] == pytest.approx(rates)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: s.constant(-1), "rate"),
        (lambda: s.cosine(1, 0), "steps"),
        (lambda: s.linear(100, 0.1), "steps"),
        (lambda: s.step(1, 0), "step_size"),
        (lambda: s.multi_step(1, 5), "milestones"),
        (lambda: s.one_cycle(1, 10, pct_start=30), "pct_start"),
        (lambda: s.one_cycle(1, 10, div_factor=0), "div_factor"),
        (lambda: s.one_cycle(1, 10, anneal_strategy="cosine"), "anneal_strategy"),
        (lambda: s.warmup(-1, 0.1), "steps"),
        (lambda: s.sequence([1, 2], []), "milestone"),
        (lambda: s.sequence([1, 2, 3], [5, 2]), "milestone"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(errors.ArgumentError, match=message):
        make()


def test_a_long_schedule_is_traced_once():
    model = weights(w=0.0)
    step = nn.compile(pusher(model, nn.optim.SGD(model, s.linear(1000, 1000))))
    for _ in range(1000):
        step(-1.0)
    assert (float(model.w), step.traces) == (500500, 1)


def test_a_schedule_can_replace_a_rate(mode):
    model = weights(w=0.0)
    optimizer = nn.optim.SGD(model, 1.0)
    step = mode(pusher(model, optimizer))
    for rate in (2.0, s.constant(10), s.constant(100), 3.0):
        optimizer.lr = rate
        step(-1.0)
    assert float(model.w) == 115


def test_a_groups_bad_rate_changes_nothing(mode):
    model = weights(a=0.0, b=0.0)
    optimizer = nn.optim.SGD(model, 1.0, groups={"b": {"lr": lambda step: -1}})
    with pytest.raises(errors.ArgumentError, match="rate at step 0"):
        mode(pusher(model, optimizer))(1.0)
    assert (float(model.a), optimizer.steps) == (0, 0)
