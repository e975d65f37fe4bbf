import pytest

import nnkit as nn
from nnkit import errors
from nnkit.visitors import names, replace
from tests.helpers import Classifier


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        (nn.Linear, ["layers.0", "layers.1", "head"]),
        ((nn.LayerNorm, nn.Dropout), ["norm", "dropout"]),
        ("layers", ["layers.0", "layers.1"]),
        (["*.1", "h*"], ["layers.1", "head"]),
        ("*", ["layers.0", "layers.1", "norm", "dropout", "head"]),
    ],
)
def test_modules_are_chosen_by_type_or_pattern(choice, expected):
    assert names(replace(Classifier(), choice, nn.Sequential), nn.Sequential) == expected


@pytest.mark.parametrize("choice", [nn.Tanh, nn.Parameter, int, "head.weight", "hea", [], 3])
def test_a_choice_of_no_module_is_refused(choice):
    with pytest.raises(errors.ArgumentError):
        replace(Classifier(), choice, nn.Sequential)


def test_new_modules_take_the_mode_of_the_old():
    model = replace(Classifier().eval(), "head", lambda head: nn.Sequential(nn.Dropout(), head))
    assert not any(module.training for _, module in nn.walk(model, of=nn.Module))


def test_a_failure_leaves_nothing_replaced_or_frozen():
    model = Classifier()
    with pytest.raises(errors.DTypeError, match="LayerNorm"):
        replace(model, "*", nn.LoRA)
    assert names(model, nn.LoRA) == []
    assert model.num_parameters(trainable=True) == model.num_parameters()


def test_map_freezes_only_the_copy():
    class Adapt(nn.Visitor):
        def visit_module(self, name, module):
            return nn.LoRA(module) if name == "head" else None

    model = Classifier()
    assert Adapt().map(model).head.base.weight.frozen
    assert not model.head.weight.frozen


def test_statistics_freeze_only_where_the_replacement_lands():
    class Wrap(nn.Visitor):
        def visit_module(self, name, module):
            return nn.Residual(module.freeze()) if name == "0" else None

    model = nn.Sequential(nn.BatchNorm1d(2))
    assert Wrap().map(model)[0].body.statistics_frozen
    assert not model[0].statistics_frozen
