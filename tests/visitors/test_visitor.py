from collections import namedtuple

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from tests.helpers import Classifier, Holder, assert_close, assert_equal, fingerprint, tied_pair


class Average(nn.Visitor):
    def visit_tensor(self, name, tensor, *others):
        return nn.stack([tensor, *others]).mean(axis=0)


class Double(nn.Visitor):
    def visit_tensor(self, name, tensor):
        doubled = tensor * 2
        assert not doubled.requires_grad
        return doubled

    def visit_scalar(self, name, value):
        return value * 2


def test_map_gives_an_independent_tree_with_the_same_ties():
    first, second = tied_pair().build(0), tied_pair().build(1)
    before = fingerprint(first)
    soup = Average().map(first, second)
    assert soup.encoder.weight is soup.decoder.weight
    assert_close(soup.decoder.weight, (first.encoder.weight + second.encoder.weight) / 2)
    assert fingerprint(first) == before


def test_apply_visits_a_tie_once_and_keeps_identities():
    model = tied_pair().build(0)
    model.norms = [nn.LayerNorm(2, eps=0.25).build()] * 2
    weight, values = model.encoder.weight, model.encoder.weight.numpy()
    assert Double().apply(model) is model
    assert model.decoder.weight is weight
    assert_equal(weight, 2 * values)
    assert model.norms[1].eps == 0.5


@pytest.mark.parametrize(
    ("last", "error"),
    [
        (lambda tensor: 1 / 0, ZeroDivisionError),
        (lambda tensor: tensor[:1], errors.ShapeError),
        (lambda tensor: tensor.to("int64"), errors.DTypeError),
        (lambda tensor: np.full(4, 1e300), errors.PrecisionError),
    ],
)
def test_apply_is_all_or_nothing(last, error):
    class FailsLate(Double):
        def visit_tensor(self, name, tensor):
            return last(tensor) if name == "mean" else tensor * 2

    model = Classifier().build(0)
    before = fingerprint(model)
    with pytest.raises(error):
        FailsLate().apply(model)
    assert fingerprint(model) == before


def test_plain_results_take_the_fields_dtype():
    class Fill(nn.Visitor):
        def visit_tensor(self, name, tensor):
            return np.ones(tensor.shape)

    assert Fill().apply(nn.Linear(2, 2).to("bfloat16")).weight.dtype.name == "bfloat16"


@pytest.mark.parametrize("method", ["apply", "map"])
def test_a_replaced_module_is_replaced_everywhere(method):
    class Wrap(nn.Visitor):
        def visit_module(self, name, module):
            return nn.Sequential(module, nn.ReLU()) if isinstance(module, nn.Linear) else None

        def visit_tensor(self, name, tensor):
            raise AssertionError("the contents of a replaced module are not visited")

    layer = nn.Linear(2, 2)
    model = Holder(pair=namedtuple("Pair", "a b")(layer, 1), table={"x": [layer]})
    result = getattr(Wrap(), method)(model)
    assert isinstance(result.pair.a, nn.Sequential)
    assert result.pair.a is result.table["x"][0]
    assert (result.pair.a[0] is layer) == (method == "apply")
    assert (model.pair.a is layer) == (method == "map")


def test_a_tie_survives_when_its_holder_is_wrapped_too():
    class Wrap(nn.Visitor):
        def visit_module(self, name, module):
            return nn.Sequential(module) if name == "block" or type(module) is nn.Linear else None

    layer = nn.Linear(1, 1)
    model = Wrap().apply(Holder(block=Holder(inner=layer), again=layer))
    assert model.block[0].inner is model.again
    assert model.again[0] is layer


def test_a_replacement_that_would_make_a_cycle_is_refused():
    class Loop(nn.Visitor):
        def visit_module(self, name, module):
            return nn.Sequential(model) if name == "inner" else None

    model = Holder(inner=nn.ReLU())
    with pytest.raises(errors.StructureError, match="'inner'"):
        Loop().apply(model)
    assert type(model.inner) is nn.ReLU
