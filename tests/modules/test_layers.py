import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from tests.helpers import Classifier, assert_close, assert_equal, batch, fingerprint, training_step


def test_linear_starts_within_its_bound_and_fills_it():
    weight = nn.Linear(100, 200).build(0).weight.numpy()
    assert 0.099 < -weight.min() <= 0.1001
    assert 0.099 < weight.max() <= 0.1001


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_plain_data_takes_the_models_dtype(dtype, mode):
    model = Classifier().to(dtype).build(0)
    assert mode(model)(np.ones((2, 4), "float64")).dtype.name == dtype


@pytest.mark.parametrize(("dtype", "expected"), [("float64", 1.7e9 + 1), ("float32", 1.7e9)])
def test_layers_with_no_weights_pass_an_array_on_in_the_models_dtype(dtype, expected, mode):
    model = nn.Sequential(nn.Flatten(), nn.ReLU(), nn.PReLU()).to(dtype).build(0)
    y = mode(model)(np.full((1, 1, 1), 1.7e9 + 1))
    assert (y.dtype.name, y.item()) == (dtype, expected)


def test_dropout_keeps_the_mean_and_draws_a_new_mask_each_call(mode):
    layer = nn.Dropout(0.25).build(0)
    run = mode(layer)
    first, second = (run(nn.ones((300, 300))).numpy() for _ in range(2))
    assert_close(np.unique(first), [0, 4 / 3])
    assert abs(first.mean() - 1) < 0.01
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.015
    assert abs(np.corrcoef(first[:, 1:].ravel(), first[:, :-1].ravel())[0, 1]) < 0.015
    assert_equal(layer.reset(0)(nn.ones((300, 300))), first)
    layer.eval()
    assert_equal(run(nn.ones(3)), [1, 1, 1])


def test_two_dropout_layers_draw_different_masks():
    first, second = nn.Sequential(nn.Dropout(), nn.Dropout()).build(0)
    assert (first(nn.ones(64)) != second(nn.ones(64))).any()


def test_dropout_of_everything_gives_zeros():
    assert_equal(nn.Dropout(1)(nn.ones(3)), [0, 0, 0])


def test_sequential_is_named_and_indexed_like_a_list():
    model = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), lambda x: x + 1)
    model.append(nn.Linear(3, 3))
    model[-1] = nn.Linear(3, 1, bias=False)
    assert nn.visitors.names(model) == ["0.weight", "0.bias", "3.weight"]
    assert nn.visitors.names(model[1:]) == ["3.weight"]
    assert model.build(0)([1.0, 2.0]).shape == (1,)
    with pytest.raises(IndexError):
        model[4]


@pytest.mark.parametrize("layer", [[nn.ReLU()], nn.ReLU, {"training": nn.ReLU()}])
def test_sequential_refuses_what_is_no_layer(layer):
    with pytest.raises(nn.Error):
        nn.Sequential(layer)


def wrong_width(model):
    model.layers[1] = nn.Linear(5, 8).build(0)
    return batch()


def empty_head(model):
    model.head.weight = nn.Parameter((3, 8), nn.init.zeros)
    return batch()


@pytest.mark.parametrize(
    ("prepare", "error", "message"),
    [
        (wrong_width, ValueError, r"Classifier\.layers\.1 \(Linear\).* size 5, got shape \(6, 8\)"),
        (empty_head, errors.EmptyFieldError, r"Classifier\.head\.weight.*build\(\) or load\(\)"),
        (lambda model: (batch()[0], np.arange(6)), IndexError, "label 3 is out of range for 3"),
        (lambda model: (batch()[0], -np.arange(6)), IndexError, "label -1 is out of range"),
        (lambda model: (batch()[0], np.zeros(6)), errors.DTypeError, "integer labels"),
        (lambda model: (batch()[0], np.zeros((6, 1), int)), ValueError, r"labels of shape \(6,\)"),
    ],
)
def test_a_mistake_is_explained_and_changes_nothing(prepare, error, message, mode):
    model = Classifier().build(0).eval()
    optimizer = nn.optim.AdamW(model)
    step = mode(training_step(model, optimizer))
    step(*batch())
    arguments = prepare(model)
    before = fingerprint([model, optimizer])
    with pytest.raises(error, match=message) as caught:
        step(*arguments)
    assert isinstance(caught.value, nn.Error)
    assert fingerprint([model, optimizer]) == before


def test_dropout2d_drops_whole_channels():
    channels = nn.Dropout2d().build(0)(nn.ones((20, 20, 2, 3))).numpy().reshape(400, 6)
    assert_equal(np.unique(channels, axis=0), [[0] * 6, [2] * 6])
    assert abs(channels.mean() - 1) < 0.2
