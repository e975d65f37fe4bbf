"""Containers among the arguments and results keep their type, attributes and identity."""

import dataclasses
import time
from collections import Counter, OrderedDict, defaultdict, namedtuple
from types import SimpleNamespace

import pytest

import nnkit as nn
from nnkit import errors


class Dict(dict):
    scale = 1


class List(list):
    scale = 1


class Tuple(tuple):
    scale = 1


class Ordered(OrderedDict):
    scale = 1


class Default(defaultdict):
    scale = 1


class Named(namedtuple("Named", "x")):
    scale = 1


class Slotted(dict):
    __slots__ = ("scale", "unset")


class Doubling(dict):
    """It must not double again when it is copied."""

    def __init__(self, x, /):
        self[0] = x

    def __setitem__(self, key, value):
        super().__setitem__(key, value * 2)

    def items(self):
        return []


class Dotted(dict):
    __getattr__ = dict.__getitem__


class Record:
    def __getitem__(self, position):
        return self.x


@dataclasses.dataclass
class Open(Record):
    x: object


@dataclasses.dataclass(slots=True)
class Mixed(Record):
    """Its field is a slot, and its base class brings a dictionary."""

    x: object


@dataclasses.dataclass(slots=True, frozen=True)
class Closed:
    x: object
    scale: int = dataclasses.field(default=1, init=False)

    def __getitem__(self, position):
        return self.x


MAKERS = {
    **{kind: lambda x, kind=kind: kind({0: x}) for kind in (Dict, Ordered, Slotted, Dotted)},
    **{kind: lambda x, kind=kind: kind([x]) for kind in (List, Tuple)},
    **{kind: kind for kind in (Named, Doubling, Open, Mixed, Closed)},
    Default: lambda x: Default(int, {0: x}),
}


def scaled(kind, x, scale):
    container = MAKERS[kind](x)
    object.__setattr__(container, "scale", scale)
    return container


@pytest.mark.parametrize("kind", MAKERS)
def test_an_argument_keeps_its_attributes(kind):
    def function(batch):
        return batch[0] * batch.scale

    compiled = nn.compile(function)
    for scale in (3, 4, nn.tensor(5.0), nn.tensor(6.0)):
        batch = scaled(kind, nn.ones(()), scale)
        assert float(compiled(batch)) == float(function(batch)) >= 3
    assert compiled.traces == 2


@pytest.mark.parametrize("kind", MAKERS)
def test_a_result_keeps_its_attributes(kind):
    def function(x):
        return scaled(kind, x, x * 3)

    compiled = nn.compile(function)
    for x in (nn.tensor(1.0), nn.tensor(2.0)):
        actual, expected = compiled(x), function(x)
        assert type(actual) is kind
        assert (float(actual[0]), float(actual.scale)) == (float(expected[0]), float(x) * 3)


def test_the_standard_containers_pass_in_and_out():
    start = time.gmtime(0)

    @nn.compile
    def copied(x, *containers):
        return [container.copy() for container in containers], start

    ordered = OrderedDict(a=1, b=2)
    ordered.move_to_end("a")
    (default, order, counts), epoch = copied(0, defaultdict(list, a=1), ordered, Counter("aab"))
    assert (default["a"], default["b"], list(order)) == (1, [], ["b", "a"])
    assert (counts, type(counts), epoch.tm_year) == (Counter("aab"), Counter, 1970)
    assert copied(0, defaultdict(int))[0][0]["b"] == 0


@pytest.mark.parametrize(
    "make", [lambda x: x, lambda x: [x], lambda x: {"x": x}, Open, lambda x: SimpleNamespace(x=x)]
)
def test_what_is_passed_twice_is_one_object(make):
    compiled = nn.compile(lambda first, second: first is second)
    first, second = make(nn.ones(())), make(nn.ones(()))
    pairs = [(first, second), (first, second), (first, first), (first, first), (second, first)]
    assert [compiled(*pair) for pair in pairs] == [False, False, True, True, False]
    assert compiled.traces == 2


def test_many_tensors_alike_are_told_apart():
    compiled = nn.compile(lambda *xs: xs[0] is xs[-1])
    xs = [nn.ones(()) for _ in range(9)]
    assert [compiled(*xs), compiled(*xs), compiled(*xs[:-1], xs[0])] == [False, False, True]


def test_results_keep_their_identities():
    @nn.compile
    def function(batch):
        made = [batch["x"] * 3]
        made.append(made)
        return batch, made, made

    for _ in range(2):
        batch = {"x": nn.ones(())}
        batch["self"] = batch
        same, first, second = function(batch)
        assert (same is batch, first is second is first[1], float(first[0])) == (True, True, 3)
    assert function.traces == 1


@pytest.mark.parametrize(
    "change", [lambda batch: setattr(batch, "scale", 2), lambda batch: batch["missing"]]
)
def test_changing_one_raises(change):
    with pytest.raises(errors.CompileError, match="return the new values"):
        nn.compile(change)(scaled(Default, nn.ones(()), 3))


def test_an_object_that_an_attribute_holds_is_guarded():
    settings = SimpleNamespace(gain=1)
    compiled = nn.compile(lambda batch: batch[0] * batch.scale.gain)
    for settings.gain in (3, 4):
        assert float(compiled(scaled(Dict, nn.ones(()), settings))) == settings.gain
