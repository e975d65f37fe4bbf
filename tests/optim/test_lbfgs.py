import pickle

import numpy as np
import pytest

import nnkit as nn
from nnkit.errors import ArgumentError, CompileError, DTypeError, GradientError, NonFiniteError
from tests.helpers import Holder, assert_close, fingerprint

X = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")


def loss_of(model):
    return (model(X) - np.sin(X[:, :1])).square().mean()


def run(*more, **options):
    model = nn.Sequential(nn.Linear(3, 3), *more, nn.Tanh(), nn.Linear(3, 1)).build(seed=0)
    options = {"max_iter": 3, "history_size": 4, "line_search_fn": "strong_wolfe"} | options
    return {"model": model, "optimizer": nn.optim.LBFGS(model, **options)}


def stepped(run, count=1):
    for _ in range(count):
        run["optimizer"].step(lambda: loss_of(run["model"]))
    return run


def test_it_solves_least_squares_with_a_compiled_closure():
    model = Holder(layer=nn.Linear(3, 1, bias=False)).build(seed=0)
    model.optimizer = nn.optim.LBFGS(model)
    closure = nn.compile(lambda: (loss := loss_of(model.layer), loss.backward()))
    model.optimizer.step(closure)
    assert_close(model.layer.weight.T, np.linalg.lstsq(X, np.sin(X[:, :1]))[0], atol=1e-4)
    assert (closure.traces, model.optimizer.steps) == (1, 1)


@pytest.mark.parametrize("before", [0, 1, 3])
def test_a_run_resumes_exactly(before, tmp_path):
    first = stepped(run(), before)
    first["optimizer"].lr = 0.5
    nn.save(first, path := tmp_path / "run.safetensors")
    nn.load(loaded := stepped(run(), 2), path)
    others = loaded, pickle.loads(pickle.dumps(first)), nn.visitors.copy(first)
    stepped(first, 2)
    for other in others:
        assert fingerprint(stepped(other, 2)) == fingerprint(first)


@pytest.mark.parametrize(
    "change",
    [lambda x: x.freeze("0"), lambda x: x.reset(1), lambda x: x.append(nn.PReLU().build())],
)
def test_it_starts_afresh_for_other_parameters(change):
    old, new = stepped(run()), run()
    change(old["model"])
    new["model"] = old["model"].copy()
    new["optimizer"] = nn.optim.LBFGS(new["model"], 1, 3, None, 1e-7, 1e-9, 4, "strong_wolfe")
    assert fingerprint(stepped(old)["model"]) == fingerprint(stepped(new)["model"])


def test_it_follows_a_conversion():
    wide = stepped(run())
    wide["model"].to("float64")
    assert not nn.visitors.diff(
        stepped(wide)["model"], stepped(run(), 2)["model"].to("float64"), 1e-4
    )


@pytest.mark.parametrize("failure", [KeyboardInterrupt, NonFiniteError])
def test_a_failing_closure_changes_nothing(failure):
    both = stepped(run(nn.BatchNorm1d(3), nn.Dropout(0.1), line_search_fn=None, lr=0.1))
    before, calls = fingerprint(both), iter([1, 1, np.nan])

    def closure():
        loss, factor = loss_of(both["model"]), next(calls)
        if factor != 1 and failure is KeyboardInterrupt:
            raise failure
        return loss * factor

    with pytest.raises(failure):
        both["optimizer"].step(closure)
    assert fingerprint(both) == before


def test_the_line_search_backs_away_from_where_the_loss_is_not_finite():
    x = nn.Parameter.of([5.0])
    with pytest.raises(NonFiniteError, match='line_search_fn="strong_wolfe"'):
        nn.optim.LBFGS(x).step(lambda: (x - x.log()).sum())
    nn.optim.LBFGS(x, line_search_fn="strong_wolfe").step(lambda: (x - x.log()).sum())
    assert_close(x, [1], atol=1e-3)


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda m, o: o.step(loss_of(m).backward()), DTypeError, r"step\(lambda: loss_of\(model"),
        (lambda m, o: o.step(lambda: 1.0), DTypeError, "to return the loss"),
        (lambda m, o: o.step(lambda: loss_of(m.copy())), GradientError, "on no parameter"),
        (lambda m, o: m.to("float16") and o.step(list), DTypeError, "float32"),
        (lambda m, o: nn.compile(lambda: o.step(list))(), CompileError, "its closure"),
        (lambda m, o: nn.optim.LBFGS(m, line_search_fn="armijo"), ArgumentError, "strong_wolfe"),
    ],
)
def test_mistakes_are_named(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake(*run().values())
