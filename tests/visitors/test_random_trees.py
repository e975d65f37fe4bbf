"""Random trees under random sequences of visitors, beside a record of what they should hold."""

import copy
import pickle
import random
from collections import namedtuple

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors, visitors
from tests.helpers import assert_equal, fingerprint

Pair = namedtuple("Pair", "left right")
SCALARS = [0.1, -0.0, float("inf"), True, 2**53 + 1, "é\n"]


class Node(nn.Module):
    level = nn.Scalar(int, default=0)

    def __init__(self, children):
        self.setting = "no state"
        for key, child in children.items():
            setattr(self, key, child)


def random_tree(seed):
    """Nested containers and modules, in which a quarter of the places repeat an earlier part."""
    choose, made = random.Random(seed), []

    def leaf():
        shape = choose.choice([(), (0,), (3,), (2, 3)])
        return choose.choice(
            [
                lambda: nn.Parameter(shape, nn.init.Normal()),
                lambda: nn.Buffer(shape, nn.init.Uniform(4), full_precision=choose.random() < 0.5),
                lambda: nn.Buffer(shape, nn.init.Constant(2049), "int64"),
                lambda: nn.Buffer.of(nn.SparseBatch([[choose.randrange(5), -1]], 5)),
                lambda: nn.State(value=choose.choice(SCALARS)),
                lambda: nn.Linear(2, 3),
                nn.Dropout,
            ]
        )()

    def part(depth):
        if made and choose.random() < 0.25:
            return choose.choice(made)
        if depth == 0 or choose.random() < 0.2:
            made.append(leaf())
        else:
            parts = {f"k{n}": part(depth - 1) for n in range(choose.randint(2, 3))}
            items = list(parts.values())
            forms = [Node(parts), parts, items, tuple(items), Pair(items[0], items[1:])]
            made.append(choose.choice(forms))
        return made[-1]

    return Node({"body": part(3), "more": part(2), "head": nn.Linear(2, 3)})


def places(value, path=()):
    """Every path to a field or module, found without nnkit's traversal."""
    if isinstance(value, nn.Tensor | nn.Module | nn.State | nn.SparseBatch):
        yield ".".join(path), value
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    elif isinstance(value, nn.Module | nn.SparseBatch):
        value = vars(value)
    for key, child in value.items() if isinstance(value, dict) else ():
        yield from places(child, (*path, str(key).lstrip("_")))


def ties(tree):
    first = {}
    return {name: first.setdefault(id(item), name) for name, item in places(tree)}


def fields(tree):
    return {name: item for name, item in places(tree) if isinstance(item, nn.Field)}


def scalars(tree):
    holders = [(name, vars(x)) for name, x in places(tree) if isinstance(x, Node | nn.State)]
    return {name: repr(held.get("level", held.get("value"))) for name, held in holders}


class Negate(nn.Visitor):
    def __init__(self, fail_at=None):
        self.fail_at = fail_at

    def visit_tensor(self, name, tensor):
        if name == self.fail_at:
            raise ZeroDivisionError
        return -tensor if tensor.is_floating else None


class Trial:
    """Each method applies a visitor to `tree`, and does the same to `values` and `scalars`."""

    def __init__(self, seed, folder):
        self.seed, self.choose, self.path = seed, random.Random(seed), folder / "tree.safetensors"
        self.tree = self.fresh().build(seed)
        self.ties = ties(self.tree)
        self.expect(self.tree)

    def fresh(self):
        return random_tree(self.seed)

    def expect(self, tree):
        self.values = {name: field.numpy() for name, field in fields(tree).items()}
        self.scalars = scalars(tree)

    def check(self):
        assert (ties(self.tree), scalars(self.tree)) == (self.ties, self.scalars)
        found = fields(self.tree)
        assert visitors.names(self.tree) == [name for name in found if self.ties[name] == name]
        for name, field in found.items():
            assert field.dtype == self.values[name].dtype, name
            assert_equal(field, self.values[name])

    def cast_values(self, dtype):
        for name, field in fields(self.tree).items():
            if field.is_floating:
                wide = field.full_precision and dtype != "float64"
                self.values[name] = self.values[name].astype("float32" if wide else dtype)

    def become(self, other):
        """Goes on with a copy, after showing that the original no longer matters."""
        for field in fields(self.tree).values():
            field.assign(0)
        self.tree.level = -1
        self.tree = other

    def do_convert(self):
        dtype = self.choose.choice(["float16", "bfloat16", "float32", "float64"])
        if self.choose.random() < 0.5:
            self.become(self.tree.to(dtype, copy=True))
        else:
            self.tree.to(dtype)
        self.cast_values(dtype)

    def do_copy(self):
        ways = [visitors.copy, copy.deepcopy, lambda tree: pickle.loads(pickle.dumps(tree))]
        self.become(self.choose.choice(ways)(self.tree))

    def do_negate(self):
        self.choose.choice(
            [lambda: Negate().apply(self.tree), lambda: self.become(Negate().map(self.tree))]
        )()
        self.values = {name: x if x.dtype.kind == "i" else -x for name, x in self.values.items()}

    def do_average(self):
        self.become(visitors.average(self.tree, Negate().map(self.tree)))
        for name, values in self.values.items():
            if values.dtype.kind != "i" and not name.endswith(".values"):
                self.values[name] = np.zeros_like(values)

    def do_set_a_scalar(self):
        self.tree.level = self.choose.randrange(2**60)
        self.scalars[""] = repr(self.tree.level)

    def do_reset(self):
        seed = self.choose.randrange(100)
        self.tree.to("float32").reset(seed)
        self.expect(self.fresh().build(seed))

    def do_move_into_an_empty_tree(self):
        target = self.fresh().to("float64")
        way = self.choose.choice(["file", "arrays", "copy_into"])
        if way == "file":
            self.tree.save(self.path)
            target.load(self.path)
        elif way == "arrays":
            target.load_state_dict(self.tree.state_dict()).level = self.tree.level
        else:
            visitors.copy_into(self.tree, target)
        self.become(target)
        self.cast_values("float64")

    def do_swap(self):
        other = self.fresh().build(1)
        visitors.swap(self.tree, other)
        assert fingerprint(self.tree) == fingerprint(self.fresh().build(1))
        self.become(other)

    def do_what_changes_no_value(self):
        self.tree.freeze().unfreeze("head").eval().build(5).summary()
        visitors.replace(self.tree, nn.Linear, lambda layer: nn.LoRA(layer, 1)).build(5)
        bases = {id(layer.base): layer for _, layer in nn.walk(self.tree, of=nn.LoRA)}
        assert len(bases) == len(visitors.names(self.tree, nn.LoRA))
        visitors.replace(self.tree, nn.LoRA, lambda layer: layer.base)

    def do_fail(self):
        odd = Negate().map(self.tree)
        odd.head.bias = nn.Parameter.of(np.full(3, 1e300), "float64")
        arrays = odd.state_dict() | {"head.bias": np.ones(4)}
        odd.level += 1
        failures = [
            lambda: Negate(self.choose.choice(visitors.names(self.tree))).apply(self.tree),
            lambda: visitors.convert([self.tree, odd], "bfloat16"),
            lambda: self.tree.load_state_dict(arrays),
            lambda: visitors.swap([self.tree, nn.Buffer.of(0)], [odd, nn.Buffer.of(0.0)]),
            lambda: visitors.copy_into(
                [odd, nn.Buffer.of(1e9)], [self.tree, nn.Buffer.of(0, "float16")]
            ),
            lambda: visitors.reset([self.tree, nn.Buffer((2,), lambda rng, shape: 1 / 0)]),
            lambda: visitors.replace([self.tree, nn.ReLU()], (nn.Linear, nn.ReLU), nn.LoRA),
            lambda: self.tree.freeze("head", "nothing"),
        ]
        before = fingerprint(self.tree), self.tree.num_parameters(trainable=True)
        with pytest.raises((errors.Error, ZeroDivisionError)):
            self.choose.choice(failures)()
        assert (fingerprint(self.tree), self.tree.num_parameters(trainable=True)) == before


@pytest.mark.parametrize("seed", range(40))
def test_ties_scalars_and_values_survive_and_a_failure_changes_nothing(seed, tmp_path):
    trial = Trial(seed, tmp_path)
    steps = [name for name in vars(Trial) if name.startswith("do_")] + ["do_fail", "do_convert"]
    for step in trial.choose.choices(steps, k=16):
        getattr(trial, step)()
        trial.check()
