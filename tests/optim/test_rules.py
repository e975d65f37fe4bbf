"""Each rule, and what can be done around any of them."""

import copy
import pickle

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from nnkit.optim import SGD, Adagrad, Adam, AdamW, Lookahead, Muon, RAdam, RMSprop
from tests.helpers import assert_close, assert_equal, fingerprint
from tests.optim.test_optimizer import pusher, weights

SLOPES = np.random.default_rng(0).standard_normal((9, 3, 2), "float32")
MAKERS = {
    "SGD": lambda model: SGD(model, 0.1, momentum=0.9, nesterov=True),
    "AMSGrad": lambda model: Adam(model, 0.1, amsgrad=True),
    "AdamW": lambda model: AdamW(model, nn.optim.schedules.cosine(0.1, 9)),
    "RAdam": lambda model: RAdam(model, 0.1),
    "RMSprop": lambda model: RMSprop(model, momentum=0.5, centered=True),
    "Adagrad": lambda model: Adagrad(model, 0.1, lr_decay=0.1),
    "Muon": lambda model: Muon(model, 0.1),
    "Lookahead": lambda model: Lookahead(AdamW(model.to("bfloat16"), 0.1), k=3),
}


@pytest.mark.parametrize("name", MAKERS)
def test_a_resumed_run_has_the_same_bits(name, mode, tmp_path):
    def start():
        model = weights(w=np.ones((3, 2)))
        return [model, MAKERS[name](model)]

    def train(run, slopes):
        step = mode(pusher(*run))
        for slope in slopes:
            step(slope)
        return fingerprint(run)

    run, loaded = start(), start()
    halfway = train(run, SLOPES[:4])
    nn.save(run, tmp_path / "run")
    nn.load(loaded, tmp_path / "run")
    twins = [loaded, copy.deepcopy(run), pickle.loads(pickle.dumps(run))]
    unbroken = train(run, SLOPES[4:])
    assert unbroken[0]["0.w"] != halfway[0]["0.w"]
    assert all(train(twin, SLOPES[4:]) == unbroken for twin in twins)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda x: Adam(x, 1, (0, 0), 0, amsgrad=True), -1 - 3 / 4),
        (lambda x: RAdam(x, 1, (0.5, 0.999)), -4 - 2.5 / 0.75),  # too early to adapt
        (lambda x: RMSprop(x, 1, 0.75, 0), -2 - 3 / 5.25**0.5),
        (lambda x: Adagrad(x, 1, lr_decay=1, initial_accumulator_value=9), -0.8 - 1.5 / 34**0.5),
        (lambda x: SGD(x, 1, maximize=True), 7),
        (lambda x: SGD(x, 1, clip_value=3.5), -6.5),
        (lambda x: SGD(x, 1, l1=0.5), -6.5),  # zero has no sign
        (lambda x: SGD(x, 1, groups={"w": {"clamp": (-5, None)}}), -5),
        (lambda x: Lookahead(SGD(x, 1), 2, 0.25), -7 / 4),
    ],
)
def test_two_steps_by_hand(make, expected):
    model = weights(w=0.0)
    step = pusher(model, make(model))
    step(4.0), step(3.0)
    assert_close(model.w, expected)


def test_a_clamped_master_does_not_run_on_past_the_bound(mode):
    model = weights("bfloat16", w=0.0)
    step = mode(pusher(model, SGD(model, 1.0, clamp=(-1, 1))))
    step(nn.tensor(5.0)), step(nn.tensor(-0.5))
    assert float(model.w) == -0.5


def test_centered_rmsprop_survives_a_steady_gradient():
    model = weights(w=np.zeros((3, 2)))
    step = pusher(model, RMSprop(model, alpha=0.5, centered=True))
    for _ in range(40):
        step(SLOPES[0])
    assert model.w.isfinite().all()


def test_lookahead_is_one_with_its_optimizer_and_keeps_loaded_weights():
    model = weights(w=0.0)
    inner = SGD(model, 1.0)
    pusher(model, inner)(-1.0)
    step = pusher(model, Lookahead(inner, k=3))
    inner.lr = 2.0
    step(-1.0)
    model.load_state_dict({"w": np.float32(100)})
    step(-1.0)
    assert (float(model.w), inner.steps) == (100, 3)  # 102, less half of the two steps


def test_one_backward_pass_feeds_muon_and_another_optimizer():
    model = weights(matrix=np.zeros((3, 2)), bias=0.0)
    optimizers = [Muon(model.matrix, 1.0), SGD(model.bias, 1.0)]
    grads = ((model.matrix * SLOPES[0]).sum() + model.bias).backward()
    for optimizer in optimizers:
        optimizer.step(grads)
    spectrum = np.linalg.svd(model.matrix.numpy() / 1.5**0.5, compute_uv=False)
    assert_close(spectrum, [1, 1], atol=0.35)
    assert float((model.matrix * SLOPES[0]).sum()) < 0
    assert_equal(model.bias, -1)


def test_muon_refuses_what_is_no_matrix_once_it_is_trainable():
    model = nn.Linear(2, 3).build(0)
    with pytest.raises(errors.ShapeError, match="'bias'"):
        Muon(model)
    optimizer = Muon(model.freeze("bias"))
    with pytest.raises(errors.ShapeError, match="'bias'"):
        pusher(model.unfreeze(), optimizer)(1.0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: SGD(x, clamp=(1, -1)), "clamp"),
        (lambda x: SGD(x, clamp=1), "clamp"),
        (lambda x: SGD(x, groups={"w": {"l1": -1}}), "l1"),
        (lambda x: SGD(x, clip_value=float("nan")), "clip_value"),
        (lambda x: SGD(x, fused=True), "no option 'fused'"),
        (lambda x: Adam(x, betas=0.9), "betas"),
        (lambda x: RMSprop(x, alpha=1), "alpha"),
        (lambda x: Adagrad(x, lr_decay=-1), "lr_decay"),
        (lambda x: Muon(x, touched_rows_only=True), "whole matrices"),
        (lambda x: Muon(x, adjust_lr_fn="rms"), "adjust_lr_fn"),
        (lambda x: Lookahead(x), "expected an optimizer"),
        (lambda x: Lookahead(SGD(x), k=0), "k to be"),
        (lambda x: Lookahead(SGD(x), alpha=2), "alpha"),
        (lambda x: Lookahead(Lookahead(SGD(x))), "already"),
        (lambda x: setattr(Lookahead(SGD(x)), "k", 2), "fixed"),
        (lambda x: setattr(SGD(x), "clip_value", 2), "fixed"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(errors.Error, match=message):
        make(weights(w=np.zeros((3, 2))))
