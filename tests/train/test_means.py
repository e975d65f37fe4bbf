"""No figure and no step depends on how the data was cut into batches."""

import math
from functools import partial

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from nnkit import functional as F
from nnkit.train import Batches, accuracy, evaluate
from tests.helpers import assert_same_weights, fingerprint
from tests.train.runs import data, fit, network, padded, tagger

WEIGHTS = np.array([0.01, 0.3, 0.002])  # no batch's total reaches 1


def entropy(model, x, y, **options):
    return F.cross_entropy(model(x).swapaxes(1, 2), y, **options)


def masked_square(model, x, y):
    """NaN for a batch that is all padding."""
    mask = nn.tensor(y >= 0)
    return (model(x)[..., 0].square() * mask).sum() / mask.sum(), mask.sum()


def first_tokens(model, x, y):
    return F.cross_entropy(model(x)[:, 0], y[:, -1])


LOSSES = {
    "cross-entropy": entropy,
    "class weights": partial(entropy, weight=WEIGHTS),
    "smoothed": partial(entropy, weight=WEIGHTS, label_smoothing=0.1),
    "another index": lambda m, x, y: entropy(m, x, y % 100, ignore_index=0),
    "NLL": lambda m, x, y: F.nll_loss(F.log_softmax(m(x)).swapaxes(1, 2), y, WEIGHTS),
    "probabilities": lambda m, x, y: F.cross_entropy(m(x), F.softmax(x[..., :3], 1)),
    "a pair": masked_square,
    "halved": lambda *given: entropy(*given) * 0.5,
    "with a penalty": lambda m, x, y: entropy(m, x, y) + m[0].weight.square().sum() * 0.1,
    "with a mean over rows": lambda m, x, y: entropy(m, x, y) + m(x).square().mean(),
    "two heads": lambda *given: nn.stack([entropy(*given), first_tokens(*given)]).mean(),
    "a learned factor": lambda m, x, y: entropy(m, x, y) * m[0].bias[0].exp(),
    "perplexity": lambda *given: entropy(*given).exp(),
    "with an unused mean": lambda m, x, y: (entropy(m, x, y), m(x).square().mean())[1],
}
METRICS = LOSSES | {
    "accuracy": lambda m, x, y: accuracy(lambda x: m(x).swapaxes(1, 2), x, y),
    "errors": lambda m, x, y: 1 - accuracy(lambda x: m(x).swapaxes(1, 2), x, y),
    "a list of means": lambda m, x, y: m(x).mean(axis=0),
    "compiled already": nn.compile(entropy),
    "chosen values": lambda m, x, y: m(x)[y >= 0],
}


def whole(function, model, *arrays):
    value = getattr(function, "__wrapped__", function)(model, *arrays)
    return value[0] if isinstance(value, tuple) else value.mean()


@pytest.mark.parametrize("size", [1, 2, 3])
def test_figures_are_those_of_one_batch(size):
    model = tagger("float64")
    expected = {name: float(whole(x, model, *padded())) for name, x in METRICS.items()}
    found = evaluate(model, Batches(*padded(), batch_size=size), METRICS, compile=False)
    assert found == pytest.approx(expected, rel=1e-12)


def assert_steps_are_those_of_one_batch(loss, size, compile, dtype="float64", atol=1e-12, **more):
    ours, theirs = tagger(dtype), tagger(dtype)
    batches = Batches(*padded(), batch_size=size)
    _, run = fit(ours, batches, loss=loss, accumulate=7, compile=compile, **more)
    optimizer = nn.optim.SGD(theirs, lr=0.1)
    for record in run.history:
        value = whole(loss, theirs, *padded())
        assert record["loss"] == pytest.approx(float(value), abs=atol)
        optimizer.step(value.backward())
    assert_same_weights(ours, theirs, rtol=0, atol=atol)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("size", [1, 3])
def test_accumulated_steps_are_those_of_one_batch(name, size):
    assert_steps_are_those_of_one_batch(LOSSES[name], size, compile=False)


def test_compiled():
    loss, model = LOSSES["with a mean over rows"], tagger()
    assert_steps_are_those_of_one_batch(loss, 1, True, "float32", 1e-6)
    metrics = {name: METRICS[name] for name in ("class weights", "errors")}
    expected = {name: float(whole(x, model, *padded())) for name, x in metrics.items()}
    assert evaluate(model, Batches(*padded(), batch_size=1), metrics) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["class weights", "a pair", "two heads"])
def test_with_a_loss_scale(name, plain):
    scale = nn.train.LossScale(1024)
    assert_steps_are_those_of_one_batch(LOSSES[name], 1, True, loss_scale=scale)


@pytest.mark.parametrize("name", ["cross-entropy", "class weights", "halved"])
def test_an_epochs_loss_weighs_steps_by_their_counts(name, plain):
    model, loss = tagger(), LOSSES[name]
    batches = Batches(*padded(), batch_size=1)
    _, run = fit(model, batches, 1, nn.optim.SGD(model, lr=0), loss, validation=batches)
    expected = pytest.approx(float(loss(model, *padded())))
    assert (run.metrics["loss"], run.metrics["validation_loss"]) == (expected, expected)


def test_rows_of_one_and_of_four_tokens(plain):
    scores = np.zeros((2, 2, 4), "float32")
    scores[0, 1], scores[1, 0] = 4, 4
    labels = np.array([[0, -100, -100, -100], [0, 0, 0, 0]])
    metrics = {"loss": lambda _, x, y: F.cross_entropy(x, y)}
    found = evaluate(network(), Batches(scores, labels, batch_size=1), metrics)
    assert found["loss"] == pytest.approx(0.8181, abs=1e-4)


@pytest.mark.parametrize("size", [1, 3, 8])
def test_accuracy_leaves_out_padding(size, plain):
    scores, labels = np.eye(3)[[0, 1, 2, 0, 1, 0, 0, 0]], np.array([0, 1, 2, 0, 2, *[-100] * 3])

    def measured(labels, metric=accuracy):
        batches = Batches(scores, labels, batch_size=size)
        return evaluate(nn.Identity(), batches, {"it": metric})["it"]

    assert measured(labels) == pytest.approx(0.8)
    assert math.isnan(measured(np.full(8, -100)))
    with pytest.raises(errors.OutOfRangeError, match=r"partial\(.*accuracy, ignore_index=156\)"):
        measured(labels.astype("uint8"))
    assert measured(labels.astype("uint8"), partial(accuracy, ignore_index=156)) == pytest.approx(
        0.8
    )


def test_a_step_of_nothing_but_padding_moves_nothing(plain):
    x, y = padded()
    model, run = fit(tagger(), Batches(x, y * 0 - 100, batch_size=2), loss=entropy, accumulate=2)
    assert fingerprint(model) == fingerprint(tagger())
    assert run.loss == 0


@pytest.mark.parametrize("is_padded", [True, False])
def test_a_second_pass_repeats_the_draws_and_moves_no_state_twice(is_padded):
    def trained(factor):
        nn.seed(0)
        model, calls = tagger("float64", nn.Dropout(0.5), nn.BatchNorm1d(5)), []

        def loss(model, x, y):
            calls.append(None)
            value = entropy(model, F.dropout(nn.tensor(x), 0.2), y if is_padded else y % 2)
            return value if factor is None else value * factor

        fit(model, Batches(*padded(), batch_size=2), loss=loss, accumulate=2, compile=False)
        return model, nn.rng.tolist(), len(calls)

    (bare, stream, calls), (derived, other_stream, other_calls) = trained(None), trained(1.0)
    assert_same_weights(bare, derived, rtol=0, atol=1e-12)
    assert (stream, calls, other_calls) == (other_stream, 8, 18 if is_padded else 8)


def test_a_mean_for_each_sample(plain):
    def each(model, x, y):
        return sum(entropy(model, x[[n]], y[[n]]) for n in range(len(x))) / len(x)

    model, (x, y) = tagger("float64"), padded()
    found = evaluate(model, Batches(x, y % 2, batch_size=3), {"it": each})
    assert found["it"] == pytest.approx(float(each(model, x, y % 2)))
    with pytest.raises(errors.ArgumentError, match=r"such as \(loss, x\.shape\[0\]\)"):
        evaluate(model, Batches(x, y, batch_size=3), {"it": each})
    assert_steps_are_those_of_one_batch(lambda m, x, y: (each(m, x, y), x.shape[0]), 3, False)


@pytest.mark.parametrize(
    ("count", "message"), [(-1, "from 0 up"), (math.nan, "from 0 up"), ("4", "a number, got str")]
)
def test_bad_counts(count, message, plain):
    with pytest.raises(errors.Error, match=message):
        fit(tagger(), Batches(*padded(), batch_size=2), loss=lambda *xs: (entropy(*xs), count))


def test_a_mask_is_no_count(plain):
    with pytest.raises(errors.ShapeError, match=r"mask\.sum\(\)"):
        assert_steps_are_those_of_one_batch(lambda m, x, y: (entropy(m, x, y), y >= 0), 2, False)
    assert_steps_are_those_of_one_batch(
        lambda m, x, y: (entropy(m, x, y), (y >= 0).sum()), 2, False
    )


def test_batch_norm_on_a_last_batch_of_one(plain):
    def trained(size, **options):
        batches = Batches(*(x[:size] for x in data(17)), batch_size=8, **options)
        return fit(network(nn.BatchNorm1d(8)).build(seed=0), batches)[0]

    with pytest.raises(errors.ShapeError, match="pass drop_last=True to Batches"):
        trained(17)
    assert fingerprint(trained(17, drop_last=True)) == fingerprint(trained(16))
