import pytest

import nnkit as nn
from nnkit import errors
from tests.helpers import assert_equal


def test_residual_adds_its_input_or_its_shortcut():
    x = nn.tensor([2.0, 3.0])
    assert_equal(nn.Residual(nn.square)(x), [6, 12])
    assert_equal(nn.Residual(nn.power, shortcut=nn.negative)(x, 3), [6, 24])
    assert nn.visitors.names(nn.Residual(nn.PReLU(), nn.PReLU())) == [
        "body.weight",
        "shortcut.weight",
    ]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[[4, 9]], [[-2, -3]]]),
        ({"merge": "sum"}, [[2, 6]]),
        ({"merge": "concatenate"}, [[4, 9, -2, -3]]),
        ({"merge": "concatenate", "axis": 0}, [[4, 9], [-2, -3]]),
    ],
)
def test_parallel_merges_its_branches(options, expected):
    assert_equal(nn.Parallel(nn.square, nn.negative, **options)(nn.tensor([[2.0, 3.0]])), expected)


def test_branches_may_be_named():
    model = nn.Parallel({"policy": nn.PReLU(), "value": nn.PReLU()})
    assert nn.visitors.names(model) == ["policy.weight", "value.weight"]
    assert model[1] is model.value


@pytest.mark.parametrize(
    "model",
    [nn.Residual(nn.Linear(4, 1)), nn.Parallel(nn.Identity(), nn.Linear(4, 1), merge="sum")],
)
def test_shapes_that_only_broadcast_are_not_added(model):
    with pytest.raises(errors.ShapeError, match=r"\(3, 4\) and \(3, 1\)"):
        model.build(0)(nn.ones((3, 4)))


def test_a_function_assigned_over_a_layer_takes_its_place():
    model = nn.Sequential({"first": nn.ReLU(), "last": nn.Hardtanh()})
    model.first = nn.negative
    assert_equal(model(nn.tensor([-0.5, 2.0])), [0.5, -1])
