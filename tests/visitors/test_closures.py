from collections import deque
from copy import deepcopy
from functools import partial
from types import SimpleNamespace

import pytest

import nnkit as nn
from nnkit import errors
from nnkit.visitors import replace
from tests.helpers import assert_equal


class Wrapping(nn.Module):
    def __init__(self, wrap):
        self.layer = nn.Linear(2, 2)
        self.function = wrap(self, self.layer)

    def run(self, x):
        return self.layer(x)


def by_default(_, layer):
    return lambda x, layers=(layer,): layers[0](x)


# How the function is made, whether a copy can follow it, and whether a replacement can.
WRAPPERS = {
    "a method": (lambda model, _: model.run, True, True),
    "a compiled method": (lambda model, _: nn.compile(model.run), True, True),
    "a recomputed method": (lambda model, _: nn.recompute(model.run), True, True),
    "a recomputed layer": (lambda _, layer: nn.recompute(layer), True, False),
    "a lambda over the model": (lambda model, _: lambda x: model.layer(x), False, True),
    "a compiled layer": (lambda _, layer: nn.compile(layer), True, False),
    "the layer's forward": (lambda _, layer: layer.forward, True, False),
    "a lambda over the layer": (lambda _, layer: lambda x: layer(x), False, False),
    "a compiled lambda": (lambda _, layer: nn.compile(lambda x: layer(x)), False, False),
    "a partial lambda": (lambda _, layer: partial(lambda x: layer(x)), False, False),
    "a default": (by_default, False, False),
}


@pytest.mark.parametrize("copied", [nn.Module.copy, deepcopy])
@pytest.mark.parametrize("case", WRAPPERS)
def test_a_copy_uses_its_own_layers_or_is_refused(case, copied):
    wrap, can_copy, _ = WRAPPERS[case]
    model = Wrapping(wrap).build(0)
    if can_copy:
        copy = copied(model)
        copy.layer.bias.assign(7)
        assert_equal(copy.function(nn.zeros(2)), [7, 7])
    else:
        with pytest.raises(errors.StructureError, match="'function' closes over"):
            copied(model)


@pytest.mark.parametrize("case", WRAPPERS)
def test_a_replacement_is_used_everywhere_or_is_refused(case):
    wrap, _, can_replace = WRAPPERS[case]
    model = Wrapping(wrap).build(0)
    if can_replace:
        assert_equal(replace(model, nn.Linear, nn.Identity).function(nn.ones(2)), [1, 1])
    else:
        with pytest.raises(errors.StructureError, match="'function' holds 'layer'"):
            replace(model, nn.Linear, nn.LoRA)
        assert not model.layer.weight.frozen


def test_a_module_may_be_replaced_together_with_its_own_functions():
    model = nn.Sequential(Wrapping(lambda model, _: model.run))
    assert isinstance(replace(model, Wrapping, nn.Residual)[0], nn.Residual)


@pytest.mark.parametrize("wrap", [deque, set, lambda x: SimpleNamespace(layers=x)])
def test_a_closure_is_followed_through_any_standard_container(wrap):
    model = nn.Sequential(nn.Linear(1, 1)).build(0)
    held = wrap([model[0]])
    model.hook = lambda: held
    with pytest.raises(nn.Error, match="closes over"):
        model.copy()
