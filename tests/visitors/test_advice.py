"""Each repair that a visitor's error suggests gives the right values."""

import ast
import re
from collections import deque
from functools import partial

import numpy as np
import pytest

import nnkit as nn
from nnkit import visitors
from tests.helpers import Holder, assert_equal, fingerprint


def advice_for(mistake, *arguments, **options):
    with pytest.raises(nn.Error) as refusal:
        mistake(*arguments, **options)
    return str(refusal.value)


def pair(first=1.0, second=2.0):
    return Holder(body=nn.Parameter.of([first]), head=nn.Parameter.of([second]))


def values(tree):
    return {name: field.tolist() for name, field in nn.walk(tree)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


ONE, TWO, ZERO = np.float32([1]), np.float32([2]), np.float32([0])
# What is stored, the advice, the options that follow it, and then the body and the head.
LOADS = [
    ({"body": ONE}, "pass their patterns as skip=", {"skip": "head"}, (1, 0)),
    ({"body": ONE, "head": np.ones(2)}, "pass their patterns as skip=", {"skip": "head"}, (1, 0)),
    (
        {"body": ONE, "head": TWO, "tail": ZERO},
        "pass their patterns as allow_unexpected=",
        {"allow_unexpected": "tail"},
        (1, 2),
    ),
    (
        {"body": ONE, "heads": TWO},
        "'heads' for 'head'; if those are meant, pass rename=",
        {"rename": {"heads": "head"}},
        (1, 2),
    ),
    ({"body": ONE, "top": TWO}, "renamed, pass rename=", {"rename": {"top": "head"}}, (1, 2)),
    ({"a.body": ONE, "a.head": TWO, "b": ZERO}, "pass key='a'", {"key": "a"}, (1, 2)),
    ({"a.body": ONE, "a.head": TWO}, r"rename={'^a\\.': ''}", {"rename": {r"^a\.": ""}}, (1, 2)),
]


@pytest.mark.parametrize(("stored", "advice", "options", "expected"), LOADS)
def test_options_for_a_file_that_does_not_fit(stored, advice, options, expected, path):
    nn.checkpoint.write(path, stored)
    model = pair(0.0, 0.0)
    assert advice in advice_for(model.load, path)
    assert values(model.load(path, **options)) == values(pair(*map(float, expected)))


def test_adding_to_a_rename(path):
    nn.save({"a": {"b": pair()}}, path)
    model, rename = pair(0.0, 0.0), {r"^a\.": ""}
    more = re.search(r"add (\{.*\}) to the end", advice_for(model.load, path, rename=rename))
    assert values(model.load(path, rename=rename | ast.literal_eval(more[1]))) == values(pair())


def test_renaming_layers_that_moved(path):
    nn.Sequential(pair(), nn.ReLU(), pair(3.0, 4.0), nn.ReLU(), pair(5.0, 6.0)).save(path)
    model = nn.Sequential(*(pair(0.0, 0.0) for _ in range(3)))
    assert "rename= with a rule for each that moved" in advice_for(model.load, path)
    model.load(path, rename={"^2": "1", "^4": "2"})
    assert list(values(model).values()) == [[1], [2], [3], [4], [5], [6]]


def test_reading_all_of_a_file_that_has_a_usual_key(tmp_path):
    path = tmp_path / "run.pt"
    nn.checkpoint.write(path, {"model.body": ONE, "model.head": TWO, "extra.w": TWO})
    tree = {"model": pair(0.0, 0.0), "extra": Holder(w=nn.Buffer.of(ZERO))}
    assert 'key="" for all' in advice_for(nn.load, tree["extra"], path, key="model")
    nn.load(tree, path, key="")
    assert list(values(tree).values()) == [[1], [2], [2]]


def test_transposing(path):
    model, stored = Holder(fc=nn.Linear(3, 2, bias=False)), np.arange(6.0).reshape(3, 2)
    nn.checkpoint.write(path, {"fc.weight": stored})
    assert "transpose it with transform=" in advice_for(model.load, path)
    assert '{"*.weight": np.transpose}' in advice_for(model.load, path, transform=np.transpose)
    assert_equal(model.load(path, transform={"*.weight": np.transpose}).fc.weight, stored.T)


def test_the_calls_that_load_and_save(path):
    model = pair()
    assert "save outside it" in advice_for(nn.compile(lambda: model.save(path)))
    assert "for all, pass None" in advice_for(model.save, path, only=[])
    model.save(path, only=None)
    assert "model.load(path) or nn.load(tree, path)" in advice_for(nn.load, path, path)
    assert nn.load(loaded := pair(0.0, 0.0), path).ok
    assert values(loaded) == values(pair(0.0, 0.0).load(path)) == values(model)
    assert nn.checkpoint.read(path) == {"body": [1], "head": [2]}


# What no visitor would see, the advice, and how it is kept instead.
HOLDERS = [
    (np.ones(1), "wrap it in nn.Parameter.of or nn.Buffer.of", nn.Parameter.of),
    (nn.ones(1), "wrap it in nn.Parameter.of or nn.Buffer.of", nn.Buffer.of),
    (
        Holder(x=deque([pair()])),
        "keep them in a list, a dict or a Module",
        lambda held: list(held.x),
    ),
    (partial(pair()), "keep the module itself in the attribute", lambda wrapped: wrapped.func),
    (pair().state_dict(), "in place of a state_dict pass the model itself", lambda _: pair()),
    (3, "keep numbers and strings in an nn.State", lambda epoch: nn.State(epoch=epoch)),
]


@pytest.mark.parametrize(("hidden", "advice", "keep"), HOLDERS)
def test_what_was_hidden_is_saved(hidden, advice, keep, path):
    assert advice in advice_for(nn.save, {"x": hidden}, path)
    tree = {"x": keep(hidden)}
    nn.save(tree, path)
    other = Zeroing().map(tree)
    assert fingerprint(other) != fingerprint(tree)
    nn.load(other, path)
    assert fingerprint(other) == fingerprint(tree)


class Zeroing(nn.Visitor):
    def visit_tensor(self, name, tensor):
        return tensor * 0

    def visit_scalar(self, name, value):
        return 0


def test_renaming_a_key():
    first, second = nn.Buffer.of(1), nn.Buffer.of(2)
    assert "rename one of their keys" in advice_for(values, {"a.b": first, "a": {"b": second}})
    assert values({"c": first, "a": {"b": second}}) == {"c": 1, "a.b": 2}


def test_passing_over_what_is_not_floating():
    class Halve(nn.Visitor):
        def visit_tensor(self, name, tensor):
            return tensor / 2 if tensor.is_floating or not is_careful else None

    model, is_careful = Holder(w=nn.Buffer.of(1.0), count=nn.Buffer.of(3)), False
    assert "return None for fields that are not floating" in advice_for(Halve().apply, model)
    is_careful = True
    assert values(Halve().apply(model)) == {"w": 0.5, "count": 3}


def test_exceptions_to_a_conversion():
    model = pair(1.0, 1e5)
    assert "use a wider dtype" in advice_for(model.to, "float16")
    assert 'such as {"head": "float32"}' in advice_for(model.to, "float16", exceptions=["head"])
    both = {"*": "float16", "head": "float32"}
    assert "narrow one of them" in advice_for(model.to, "float64", exceptions=both)
    model.to("float16", exceptions={"head": "float32"})
    assert (model.body.dtype, values(model)) == ("float16", {"body": [1], "head": [1e5]})


class Calling(nn.Module):
    def __init__(self):
        self.layer = nn.Linear(1, 1).build(0)

    def forward(self, x):
        return nn.recompute(self.layer)(x)


def test_wrapping_a_module_where_it_is_called():
    model = Calling()
    model.fast = lambda x, layer=model.layer: layer(x)
    assert "wrap it where it is called" in advice_for(model.copy)
    replace = partial(visitors.replace, model, nn.Linear, nn.Identity)
    assert "look the module up where it is called" in advice_for(replace)
    del model.fast
    twin = model.copy()
    twin.layer.bias.assign(7)
    assert (twin(nn.zeros(1)).tolist(), replace()(nn.ones(1)).tolist()) == ([7], [1])


def test_the_calls_that_errors_spell_out():
    model = pair()
    loss = (model.body * model.head).sum()
    call = "named_gradients(loss.backward(), model)"
    assert call in advice_for(visitors.named_gradients, model, loss)
    named = visitors.named_gradients(loss.backward(), model)
    assert {name: x.item() for name, x in named.items()} == {"body": 2, "head": 1}
    assert "average(a, b)" in advice_for(visitors.average)
    assert values(visitors.average(model, pair(3.0, 4.0))) == values(pair(2.0, 3.0))
    assert "such as 0.999" in advice_for(nn.EMA, model, 999)
    ema = nn.EMA(model, 0.999)
    model.body.assign(1001)
    ema.update()
    assert ema.model.body.item() == pytest.approx(2)
