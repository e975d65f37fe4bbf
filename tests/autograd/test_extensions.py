"""`custom_op`, `gradcheck`, `jacobian`, `recompute` and `detect_anomaly`."""

import re
import weakref

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from nnkit import functional as F
from tests.helpers import assert_close, assert_equal


def leaf(values):
    return nn.tensor(values, "float64", requires_grad=True)


scaled_exp = nn.custom_op(
    lambda x, y, gain: x.exp() * y * gain,
    lambda g, out, x, y, gain: (g * out, g * out / y),
)


def test_a_custom_op_broadcasts_nests_and_compiles(mode):
    def derivatives(x, y):
        first = nn.grad(scaled_exp(x, y, gain=2).sum(), [x, y], create_graph=True)
        return *first, nn.grad(first[0].sum(), x)

    by_x, by_y, second = mode(derivatives)(leaf([0.0, 1.0]), leaf(3.0))
    assert_close(nn.stack([by_x, second]), [[6, 6 * np.e]] * 2)
    assert_close(by_y, 2 + 2 * np.e)


def test_a_custom_op_may_use_numpy_and_give_any_gradient():
    through = nn.custom_op(lambda x: np.round(x.numpy()), lambda g, out, x: g)
    x = leaf([0.3, 1.6])
    assert_equal(through(x), [0, 2])
    assert_equal(nn.grad(through(x).sum(), x), [1, 1])


@pytest.mark.parametrize(
    ("forward", "backward", "message"),
    [
        (lambda x, w=nn.Parameter.of(1.0): x * w, None, "would get none"),  # noqa: B008
        (lambda x: x, lambda g, out, x: (g, g), "tuple of 1 gradients"),
        (lambda x: x, lambda g, out, x: g.sum(), r"gradient of shape \(2,\)"),
    ],
)
def test_a_custom_op_that_would_lose_gradients_is_refused(forward, backward, message):
    with pytest.raises(nn.Error, match=message):
        nn.custom_op(forward, backward)(leaf([1.0, 2.0])).sum().backward()


def test_the_checker_rejects_a_slightly_wrong_gradient():
    def sine(error):
        return nn.custom_op(nn.sin, lambda g, out, x: g * x.cos() * [1, 1 + error])

    assert nn.gradcheck(sine(0), [0.1, 0.2])
    with pytest.raises(errors.GradientError, match=r"result\[1\] by element \[1\] of input 0"):
        nn.gradcheck(sine(1e-4), [0.1, 0.2])


def test_jacobian(mode):
    def both(w, x):
        return nn.jacobian(w @ x, [w, x])

    w, x = leaf([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]), leaf([7.0, 8.0])
    by_w, by_x = mode(both)(w, x)
    assert_equal(by_x, w)
    assert_equal(by_w, np.eye(3)[:, :, None] * [7, 8])
    gradient = nn.grad((x**3).sum(), x, create_graph=True)
    assert_equal(nn.jacobian(gradient, x), [[42, 0], [0, 48]])


def test_the_product_of_zeros_has_exact_higher_derivatives():
    x = leaf([0.0, 0.0, 3.0])
    assert_equal(nn.grad(x[1:].prod(), x), [0, 3, 0])
    gradient = nn.grad(x.prod(), x, create_graph=True)
    assert_equal(nn.jacobian(gradient, x), [[0, 3, 0], [3, 0, 0], [0, 0, 0]])


class Block(nn.Module):
    def __init__(self):
        self.linear, self.dropout = nn.Linear(8, 8), nn.Dropout()
        self.mean = nn.Buffer((8,), nn.init.ones)

    def forward(self, x):
        hidden = self.linear(x) * self.mean
        self.mean.assign(0.5 * self.mean + hidden.mean(0))
        return F.softmax(self.dropout(hidden)).tanh(), hidden.sum()


def test_recompute_gives_the_same_mask_and_moves_statistics_once(mode):
    outcomes = []
    for wrap in (nn.recompute, lambda block: block):
        block = Block().build(0)

        def step(x, block=block, wrap=wrap):
            y, total = wrap(block)(x)
            block.linear.weight.assign(0)  # the backward pass must not see this
            return nn.grad((y * y).sum() + total, [x, block.linear.weight])

        x = nn.tensor(np.arange(24).reshape(3, 8) / 9, "float32", requires_grad=True)
        outcomes.append([*mode(step)(x), block.mean, block.dropout.stream])
    for ours, expected in zip(*outcomes, strict=True):
        assert_close(ours, expected)


def test_recompute_lets_go_of_intermediate_values_and_nests():
    memory = []

    def inner(x):
        hidden = x.exp()
        memory.append(weakref.ref(hidden._data))
        return hidden.sin() * x

    x = leaf([0.1, 0.2])
    y = nn.recompute(lambda x: nn.recompute(inner)(x).sum())(x)
    assert memory[0]() is None
    first, plain = (nn.grad(z, x, create_graph=True) for z in (y, inner(x).sum()))
    assert_equal(first, plain)
    assert_equal(nn.grad(first.sum(), x), nn.grad(plain.sum(), x))


def test_recompute_shrinks_a_compiled_arena():
    def arena(wrap):
        def block(x):
            for _ in range(8):
                x = (x @ x).tanh()
            return x

        def step(x):
            y = x
            for _ in range(8):
                y = wrap(block)(y)
            return nn.grad(y.sum(), x)

        compiled = nn.compile(step)
        compiled(leaf(np.eye(16)))
        return int(re.search(r"(\d+) bytes of arena", compiled.explain())[1])

    assert arena(nn.recompute) < arena(lambda block: block) / 2


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt() * 0


@pytest.mark.parametrize(
    ("value", "culprit"), [(-1.0, "sqrt"), (0.0, "the gradient of sqrt")], ids=["forward", "back"]
)
@pytest.mark.parametrize("scope", ["outside", "inside"])
def test_detect_anomaly_names_the_op_and_the_module(value, culprit, scope, mode):
    model = nn.Sequential(nn.Tanh(), nn.Tanh(), Root())

    def step(x):
        return nn.grad(model(x).sum(), x)

    watched = nn.detect_anomaly()
    run = watched(mode(step)) if scope == "outside" else mode(watched(step))
    assert run(leaf([1.0])).tolist() == [0]
    with pytest.raises(errors.AnomalyError, match=rf"Sequential\.2 \(Root\): {culprit} made a NaN"):
        run(leaf([value]))
    assert step(leaf([value])).isnan()


def test_a_custom_ops_gradient_uses_what_its_forward_pass_saw():
    noisy = nn.custom_op(lambda x, s: (x + nn.random.uniform(8)) * s, lambda g, out, x, s: g * s)
    x, scale = leaf(np.zeros(8)), np.full(8, 2.0)
    y = nn.recompute(lambda x: noisy(x, s=scale).square())(x)
    scale[:] = 9
    assert_close(nn.grad(y.sum(), x), 4 * y.sqrt())
