"""Symbols agree with Python's numbers wherever their guards hold."""

import math
import operator
import pickle
import random

import numpy as np
import pytest

from nnkit.graph.primitives import NotAView, basic_slice, reshape
from nnkit.graph.sizes import Symbols, identical, maximum, minimum, spelled, upper_bound

BINARY = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
MOVES = [
    *(BINARY * 3),
    *(min, max, minimum, maximum),
    lambda x, y: x if x == y else x + 1,
    lambda x, y: x if x % 2 else y,
    lambda x, y: abs(x) ** 2 - (-y),
    lambda x, y: math.ceil(x / 3) + round(y * 0.7),
    lambda x, y: int(x * 0.1) + y.bit_length(),
    lambda x, y: (x << 2 | y) + (x * y == y * y),
]


def run(seed, inputs):
    rng, values = random.Random(seed), [*inputs, 1, 2, 3, -2, 4]
    for _ in range(6):
        values.append(rng.choice(MOVES)(rng.choice(values[::-1][:9]), rng.choice(values)))
    return values[-6:]


def attempt(function, *arguments):
    try:
        return function(*arguments)
    except ZeroDivisionError:
        return None


def test_random_arithmetic_is_followed_or_guarded():
    rng, served = random.Random(0), 0
    for seed in range(400):
        symbols = Symbols()
        example, *others = ([rng.randint(1, 6) for _ in range(3)] for _ in range(12))
        if results := attempt(run, seed, [*map(symbols.input, example)]):
            holds, evaluate = symbols.evaluator(()), symbols.evaluator(results)
            assert evaluate(*example) == run(seed, example)
            for inputs in others:
                if holds(*inputs) is not None:
                    assert evaluate(*inputs) == run(seed, inputs)
                    served += 1
    assert served > 1500


@pytest.mark.parametrize(
    ("equation", "learned"),
    [
        (lambda a, b, c, d: a == b, lambda a, b, c, d: (a * c, b * c)),
        (lambda a, b, c, d: c % 2 == 0, lambda a, b, c, d: (c // 2 * 2, c)),
        (lambda a, b, c, d: a * c == b * d, lambda a, b, c, d: (a + c, b + d)),
        (lambda a, b, c, d: c == a - 2, lambda a, b, c, d: (c + 2, a)),
    ],
)
def test_sizes_that_compare_equal_become_one(equation, learned):
    symbols = Symbols()
    sizes = [*map(symbols.input, (6, 6, 4, 4))]
    assert not identical(*learned(*sizes))
    assert equation(*sizes)
    assert identical(*learned(*sizes))
    assert symbols.evaluator(())(10, 10, 8, 8) is not None
    assert symbols.evaluator(())(10, 11, 7, 8) is None


def test_exact_quotients_and_bounds():
    a, b = map(Symbols().input, (6, 9))
    assert spelled([a * (b - 1) * 8 // (2 * b - 2), (4 * a + 3) // 2]) == "[n0 * 4, 1 + n0 * 2]"
    assert [upper_bound(x) for x in (a % 3, (a + 1) // 2 * 2 - a, a // 2, a - b)] == [
        2,
        1,
        None,
        None,
    ]


def test_once_sealed_a_symbol_is_its_value():
    symbols = Symbols()
    size = symbols.input(6) + 1
    symbols.seal()
    assert (type(size * 2), f"{size:02}", {7: "found"}[size]) == (int, "07", "found")
    assert type(pickle.loads(pickle.dumps(size))) is int
    with symbols.at([10]).bound():
        assert str(size) == "11"
    assert not symbols.guards


def test_strides_of_views_are_numpys():
    rng, ends = random.Random(0), [None, *range(-6, 7)]
    for _ in range(1500):
        array = np.zeros([rng.randint(1, 4) for _ in range(3)], "uint8").transpose(
            rng.sample(range(3), 3)
        )
        key = tuple(slice(*rng.choices(ends, k=2), rng.choice([1, 1, 2, -1, -3])) for _ in range(2))
        view, (offset, shape, strides) = (
            array[key],
            basic_slice.restride(array.shape, array.strides, key),
        )
        assert shape == view.shape
        if not view.size:
            continue
        assert offset == view.ctypes.data - array.ctypes.data
        first = rng.choice([n for n in range(1, view.size + 1) if view.size % n == 0])
        wanted = first, 1, view.size // first
        if np.shares_memory(expected := view.reshape(wanted), view):
            found = reshape.restride(shape, strides, wanted)[2]
            assert all(
                n == 1 or x == y for n, x, y in zip(wanted, found, expected.strides, strict=True)
            )
        else:
            with pytest.raises(NotAView):
                reshape.restride(shape, strides, wanted)
