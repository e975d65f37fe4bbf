import dataclasses
import math

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from nnkit.optim import SGD, Adam, AdamW
from tests.helpers import (
    Classifier,
    Holder,
    assert_close,
    assert_equal,
    batch,
    fingerprint,
    training_step,
)


def weights(dtype="float32", **values):
    return Holder(**{name: nn.Parameter.of(value, dtype) for name, value in values.items()})


def pusher(model, optimizer):
    """A step that gives every trainable parameter the gradient `slope`."""

    def step(slope):
        parameters = [p for _, p in nn.walk(model, of=nn.Parameter)]
        optimizer.step(sum((p.to("float32") * slope).sum() for p in parameters).backward())

    return step


def test_a_tied_weight_is_stepped_once(mode):
    model = weights(a=1.0)
    model.b = model.a
    optimizer = SGD(model, 0.1, momentum=0.9)
    step = mode(lambda: optimizer.step((2 * model.a + 3 * model.b).backward()))
    for expected in (0.5, -0.45):
        step()
        assert_close(model.a, expected)


def test_adamw_follows_its_formula(mode):
    model = weights(w=2.0)
    step = mode(pusher(model, AdamW(model, 0.1, betas=(0.5, 0.75), eps=0.0, weight_decay=0.5)))
    step(nn.tensor(4.0))
    assert_close(model.w, 2 * 0.95 - 0.1)
    step(nn.tensor(1.0))
    assert_close(model.w, 1.8 * 0.95 - 0.1 * (1.5 / 0.75) / math.sqrt(3.25 / 0.4375))


def test_adam_leaves_float16_weights_with_zero_gradient(mode):
    model = weights("float16", w=[1.0, -2.0])
    mode(pusher(model, Adam(model)))(0.0)
    assert_equal(model.w, [1, -2])


def test_small_steps_add_up_in_bfloat16_and_a_stale_master_is_ignored(mode):
    model = weights("bfloat16", w=1.0)
    step = mode(pusher(model, SGD(model, 0.001)))
    for _ in range(500):
        step(1.0)
    assert (model.w.dtype.name, float(model.w)) == ("bfloat16", 0.5)
    model.load_state_dict({"w": np.float32(4)})
    step(1.0)
    assert float(model.w) == 4


def test_two_optimizers_on_one_bfloat16_weight_lose_no_step(mode):
    model = weights("bfloat16", w=1.0)
    steps = [mode(pusher(model, SGD(model, rate))) for rate in (0.0013, 0.0002)]
    for _ in range(300):
        for step in steps:
            step(1.0)
    assert_close(model.w, 0.55, rtol=0, atol=2**-8)  # one unit in the last place


def test_a_float16_weight_cannot_overflow_silently(mode):
    model = weights("float16", v=0.0, w=65504.0)
    optimizer = SGD(model, 100.0)
    before = fingerprint([model, optimizer])
    with pytest.raises(errors.PrecisionError, match="'w'"):
        mode(pusher(model, optimizer))(-1.0)
    assert fingerprint([model, optimizer]) == before


@pytest.mark.parametrize(
    ("dtype", "sizes"), [("float32", [1e20, 3e38]), ("float64", [1, 1e153, 1e200, 1e308])]
)
def test_clipping_huge_gradients(dtype, sizes, mode):
    model = weights(a=np.zeros(64), b=np.zeros(36)).to(dtype)
    step = mode(SGD(model, 1e6, clip_norm=1e-6).step)
    for count, size in enumerate(sizes, 1):
        step(nn.Gradients((x, np.full(x.shape, size, dtype)) for x in (model.a, model.b)))
        assert_close(nn.concatenate([model.a, model.b]), np.full(100, -0.1 * count))


def test_groups(mode):
    model = weights(a=1.0, b=1.0, c=1.0)
    groups = {"a": {"lr_scale": 2}, "[ab]": {"weight_decay": 1.0}, "c": {"lr": 0.5}}
    mode(pusher(model, SGD(model, 0.1, groups=groups)))(1.0)
    assert_close(nn.stack([model.a, model.b, model.c]), [0.6, 0.8, 0.5])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": {"*.bias": {"eps": 0.1}, "head": {"eps": 0.2}}}, "disagree about eps"),
        ({"groups": {"tail": {}}}, "matches nothing"),
        ({"groups": {"head": {"decay": 0}}}, "unknown setting 'decay'"),
        ({"lr": -1}, "lr"),
        ({"lr": math.nan}, "lr"),
        ({"betas": (0.9, 1)}, "betas"),
        ({"clip_norm": -1}, "clip_norm"),
        ({"on_nonfinite": "ignore"}, "on_nonfinite"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(errors.ArgumentError, match=message):
        AdamW(Classifier(), **options)


@pytest.mark.parametrize("setting", ["weight_decay", "l1", "lr_scale"])
def test_a_setting_cannot_be_assigned_to_no_effect(setting):
    with pytest.raises(errors.StructureError, match=setting):
        setattr(AdamW(Classifier()), setting, 0.0)


def test_a_schedule_is_called_with_each_step_and_an_assigned_rate_is_saved(mode, tmp_path):
    model = weights(w=0.0)
    optimizer = SGD(model, lambda step: 10.0**step)
    push = pusher(model, optimizer)
    twice = mode(lambda: (push(-1.0), push(-1.0)))
    twice(), twice()
    assert (float(model.w), optimizer.lr) == (1111, 10000)
    optimizer.lr = 0.5
    twice()
    assert float(model.w) == 1112
    nn.save(optimizer, tmp_path / "optimizer")
    resumed = SGD(model, 1.0)
    nn.load(resumed, tmp_path / "optimizer")
    assert (resumed.lr, resumed.steps) == (0.5, 6)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_nonfinite_gradient_is_named_and_changes_nothing(bad, mode):
    model = weights(good=1.0, bad=1.0)
    optimizer = AdamW(model)
    step = mode(lambda x: optimizer.step((model.good + model.bad * x).backward()))
    before = fingerprint([model, optimizer])
    with pytest.raises(errors.NonFiniteError, match="of 'bad' hold"):
        step(nn.tensor(bad))
    assert fingerprint([model, optimizer]) == before


def test_a_skipped_step_advances_only_the_schedule(mode):
    model = weights("bfloat16", w=1.0)
    optimizer = AdamW(model, 0.1, on_nonfinite="skip", clip_norm=1.0)
    step = mode(pusher(model, optimizer))
    step(nn.tensor(1.0))
    before = fingerprint([model, optimizer])[0]
    step(nn.tensor(math.nan))
    after = fingerprint([model, optimizer])[0]
    assert [name for name in before if before[name] != after[name]] == ["1.steps", "1.skipped"]
    assert (optimizer.steps, optimizer.skipped) == (2, 1)


def test_unused_parameters_are_listed_and_other_trees_ignored(mode):
    model, other = weights(a=1.0, b=1.0), weights(c=1.0)
    optimizer = SGD(model, 0.5)
    step = mode(lambda name: optimizer.step((getattr(model, name) * other.c).backward()))
    for used, unused in ["ab", "ba", "ab"]:
        step(used)
        assert optimizer.unused == [unused]
    assert [float(x) for x in (model.a, model.b, other.c)] == [0, 0.5, 1]
    with pytest.raises(errors.GradientError, match="no parameter"):
        mode(lambda: optimizer.step((other.c * 2).backward()))()


def test_step_leaves_the_store_as_it_was():
    model = weights(w=1.0)
    gradients = (model.w * 30).backward()
    SGD(model, clip_norm=1.0).step(gradients)
    assert float(gradients[model.w]) == 30


def test_moments_follow_names_not_order(tmp_path):
    model = weights(a=0.0, b=0.0)
    optimizer = SGD(model, 1.0, momentum=0.5)
    optimizer.step((2 * model.a + 8 * model.b).backward())
    nn.save([model, optimizer], tmp_path / "run")
    swapped = weights(b=0.0, a=0.0)
    optimizer = SGD(swapped, 1.0, momentum=0.5)
    nn.load([swapped, optimizer], tmp_path / "run")
    pusher(swapped, optimizer)(0.0)
    assert (float(swapped.a), float(swapped.b)) == (-3, -12)


def test_state_of_a_frozen_parameter_is_saved_only_once_it_has_trained(tmp_path):
    model = weights(never=0.0, earlier=0.0, live=0.0).freeze("never")
    optimizer = SGD(model, 1.0, momentum=0.5)
    pusher(model, optimizer)(1.0)
    model.freeze("earlier")
    nn.save(optimizer, tmp_path / "optimizer")
    resumed = SGD(model, 1.0, momentum=0.5)
    nn.load(resumed, tmp_path / "optimizer")
    assert not [name for name in nn.visitors.names(resumed) if "never" in name]
    pusher(model.unfreeze(), resumed)(0.0)
    assert (float(model.never), float(model.earlier)) == (0, -1.5)


def test_another_rules_state_is_refused(tmp_path):
    model = weights(w=0.0)
    nn.save(SGD(model), tmp_path / "optimizer")
    with pytest.raises(errors.CheckpointError, match=r"missing: 'state\.w\.exp_avg'"):
        nn.load(Adam(model), tmp_path / "optimizer")


def test_the_live_values_train_after_surgery(mode):
    model = Classifier().build(0).freeze("layers.0")
    step = mode(training_step(model, AdamW(model, 0.01)))
    step(*batch())
    model.head = nn.Linear(8, 3).build(1)
    model.unfreeze().to("float64")
    before = model.state_dict()
    step(*batch())
    assert [name for name, now in model.state_dict().items() if (now == before[name]).all()] == [
        "mean"
    ]


def test_a_group_that_surgery_left_with_no_match_stops_the_step(mode, tmp_path):
    model = nn.Sequential(nn.Linear(2, 2)).build(0)
    optimizer = SGD(model, 1.0, groups={"0.weight": {"lr": 0.0}})
    step = mode(pusher(model, optimizer))
    step(1.0)
    nn.visitors.replace(model, nn.Linear, nn.Residual)
    before = fingerprint([model, optimizer])
    nn.save(optimizer, tmp_path / "state.safetensors")
    with pytest.raises(errors.ArgumentError, match=r"'0\.weight' matches nothing"):
        step(1.0)
    assert fingerprint([model, optimizer]) == before


def test_masters_outlast_a_save_with_the_average_swapped_in(mode, tmp_path):
    model = weights("bfloat16", w=1.0)
    optimizer, ema = SGD(model, 0.001), nn.EMA(model)
    step = mode(pusher(model, optimizer))
    step(1.0)
    before = fingerprint(optimizer)
    nn.visitors.swap(model, ema.model)
    nn.save([model, optimizer], tmp_path / "run.safetensors")
    nn.visitors.swap(model, ema.model)
    assert fingerprint(optimizer) == before
    model.to("float32")
    step(1.0)
    assert "state.w.master" not in nn.visitors.names(optimizer)


def test_a_reset_parameter_starts_with_fresh_state(mode):
    model = weights(w=0.0)
    step = mode(pusher(model, SGD(model, 1.0, momentum=0.9)))
    step(1.0)
    model.reset()
    step(1.0)
    assert float(model.w) == -1


def test_a_rule_is_two_small_functions(mode):
    @dataclasses.dataclass(frozen=True)
    class Adagrad(nn.optim.Rule):
        eps: float = 0.0

        def state(self):
            return ("total",)

        def update(self, weight, gradient, state, lr, step):
            total = state["total"] + gradient * gradient
            return weight - lr * gradient / (total.sqrt() + self.eps), {"total": total}

    model = weights(w=0.0)
    step = mode(pusher(model, nn.optim.Optimizer(model, Adagrad(), 1.0)))
    step(3.0), step(4.0)
    assert_close(model.w, -1.8)


def test_state_follows_any_name_of_a_tie_and_either_precision(tmp_path):
    def start(first, second, dtype):
        model = weights(dtype, **{first: 0.0})
        setattr(model, second, getattr(model, first))
        run = {"model": model}
        run["optimizer"] = SGD(run, 1.0, momentum=0.5)  # inside the tree that it trains
        return run

    for dtypes in [("float32", "bfloat16"), ("bfloat16", "float32")]:
        run, resumed = start("a", "b", dtypes[0]), start("b", "a", dtypes[1])
        pusher(*run.values())(2.0)
        nn.save(run, tmp_path / "run")
        nn.load(resumed, tmp_path / "run")
        pusher(*resumed.values())(0.0)
        assert float(resumed["model"].a) == -3


def test_state_that_a_file_lacks_is_reported(tmp_path):
    optimizer = SGD(weights(w=0.0), momentum=0.5)
    nn.save(optimizer, tmp_path / "counters", only=["steps", "skipped", "lr"])
    assert "state.w.momentum_buffer" in nn.load(optimizer, tmp_path / "counters").skipped


def test_one_huge_gradient_leaves_adams_state_finite(mode):
    model = weights(w=1.0)
    optimizer = Adam(model)
    mode(pusher(model, optimizer))(1e21)
    assert all(x.isfinite() for name, x in nn.walk(optimizer) if name.startswith("state"))
