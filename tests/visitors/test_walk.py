import functools
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from nnkit.visitors import names, select
from tests.helpers import Classifier, Holder, tied_pair


def test_nested_containers_are_walked_in_assignment_order():
    grid = [[nn.Linear(4, 4), nn.Linear(4, 4)], [nn.Linear(4, 4), nn.Linear(4, 4)]]
    model = Holder(grid=grid)
    assert (len(names(model)), model.num_parameters()) == (8, 80)
    model.extra = {"z": (nn.Buffer.of(0),), 3: nn.Buffer.of(1)}
    assert names(model)[0] == "grid.0.0.weight"
    assert names(model)[-3:] == ["grid.1.1.bias", "extra.z.0", "extra.3"]


@pytest.mark.parametrize(
    ("of", "expected"),
    [
        (nn.Buffer, ["mean"]),
        (nn.Scalar, ["norm.eps", "temperature"]),
        (nn.Module, ["", "layers.0", "layers.1", "norm", "dropout", "head"]),
        (nn.Linear, ["layers.0", "layers.1", "head"]),
    ],
)
def test_of_picks_a_kind(of, expected):
    assert names(Classifier(), of) == expected


def test_what_is_tied_comes_once_under_its_first_name():
    model = tied_pair()
    model.again = model.decoder
    assert names(model) == ["encoder.weight", "encoder.bias", "decoder.bias"]
    assert model.num_parameters() == 15
    assert select(model, "again") == ["encoder.weight", "decoder.bias"]


def cyclic():
    model = Holder(inner=[])
    model.inner.append(model)
    return model


@pytest.mark.parametrize(
    ("make", "path"),
    [
        (lambda: Holder(d={0: nn.ReLU(), "0": nn.ReLU()}), "d.0"),
        (lambda: Holder(d={"a.b": nn.Buffer.of(0), "a": {"b": nn.Buffer.of(0)}}), "d.a.b"),
        (lambda: Holder(inner=Holder(mask=np.ones(2))), "inner.mask"),
        (lambda: Holder(masks=[nn.ones(2)]), "masks.0"),
        (lambda: Holder(layers={nn.ReLU()}), "layers"),
        (lambda: Holder(layers=deque([[nn.Buffer.of(0)]])), "layers"),
        (lambda: Holder(parts=SimpleNamespace(head=nn.Linear(1, 1))), "parts"),
        (cyclic, "inner.0"),
    ],
)
def test_state_that_would_be_missed_is_refused_by_path(make, path):
    with pytest.raises(errors.StructureError, match=f"'{path}'"):
        nn.walk(make())


def test_trees_go_in_lockstep_by_name():
    a, b = nn.Buffer.of(1), nn.Buffer.of(2)
    rows = nn.walk({"x": a, "y": b}, {"y": a, "x": b}, None)
    assert [(name, int(p), int(q), r) for name, p, q, r in rows] == [
        ("x", 1, 2, None),
        ("y", 2, 1, None),
    ]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (Holder(encoder=nn.Linear(3, 3)), "only one has 'decoder.bias'"),
        (Holder(encoder=nn.Linear(3, 3), decoder=nn.Linear(3, 3)), "tied differently"),
    ],
)
def test_trees_are_compared_before_any_row(other, message):
    with pytest.raises(errors.StructureError, match=message):
        nn.walk(tied_pair(), other)


def test_trees_must_agree_in_shape():
    with pytest.raises(errors.StructureError, match=r"\(8, 4\) in one"):
        nn.walk(Classifier(8), Classifier(1))


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("head", ["head.weight", "head.bias"]),
        ("layers.*bias", ["layers.0.bias", "layers.1.bias"]),
        ("layers.[1]", ["layers.1.weight", "layers.1.bias"]),
    ],
)
def test_patterns(pattern, expected):
    assert select(Classifier(), pattern) == expected


def test_an_object_that_refers_back_to_the_tree_may_be_held():
    class Trainer:
        def __init__(self, model):
            self.model, self.optimizer, self.critic = model, nn.optim.Adam(model), nn.Linear(1, 1)

    model = Classifier()
    count = model.num_parameters()
    model.trainer = model.head.trainer = Trainer(model)
    assert model.build(0).num_parameters() == count
    assert model.head.num_parameters() == 27


def test_a_pattern_that_matches_nothing_raises_and_changes_nothing():
    model = Classifier()
    with pytest.raises(errors.ArgumentError, match="'hea' matches nothing"):
        model.freeze("layers", "hea")
    assert model.num_parameters(trainable=True) == model.num_parameters()


@pytest.mark.parametrize(
    "wrap", [nn.compile, nn.recompute, functools.partial, lambda m: nn.recompute(m.forward)]
)
def test_a_module_that_only_a_wrapper_holds_is_refused(wrap):
    layer = nn.Linear(2, 2)
    with pytest.raises(nn.errors.StructureError, match="'block' wraps a Linear"):
        Holder(block=wrap(layer)).build()
    assert Holder(block=wrap(layer), layer=layer).num_parameters() == 6
