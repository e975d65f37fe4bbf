import threading
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnkit as nn
from nnkit.errors import ArgumentError, DTypeError, ShapeError, StructureError

X = np.random.default_rng(0).normal(size=(5, 3)).astype("float32")


def mlp(*more):
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), *more, nn.Linear(3, 3)).build(seed=0)


def test_values_and_the_other_parameters_get_the_gradients():
    model, expected = mlp(), mlp()
    expected[0].weight.assign(expected[0].weight * 2)
    wanted = expected(X).square().sum().backward()
    grads = nn.call(model, {"0.weight": model[0].weight * 2}, X).square().sum().backward()
    assert_allclose(grads[model[0].weight], 2 * wanted[expected[0].weight], rtol=1e-6)
    assert_allclose(grads[model[2].bias], wanted[expected[2].bias], rtol=1e-6)
    assert len(grads) == 4
    assert not nn.visitors.diff(model, mlp())


def adapted_loss(model, values, x):
    inner = nn.grad(nn.call(model, values, x).square().mean(), [*values.values()], True)
    fast = {name: w - 0.3 * g for (name, w), g in zip(values.items(), inner, strict=True)}
    return (nn.call(model, fast, x) - x).square().mean()


def test_second_order_agrees_with_finite_differences():
    model = mlp().to("float64")
    weight, x = model[0].weight.numpy(), nn.tensor(X, "float64")

    def loss(w):
        w.requires_grad = True
        return adapted_loss(model, {"0.weight": w}, x)

    found = nn.grad(loss(w := nn.tensor(weight, "float64")), w).numpy()
    step = np.eye(3) * 1e-6
    with_step = [loss(nn.tensor(weight + sign * step, "float64")).item() for sign in (1, -1)]
    assert_allclose(np.trace(found), (with_step[0] - with_step[1]) / 2e-6, rtol=1e-6)


class Scaled(nn.Module):
    def __init__(self):
        self.layers, self.scale = {"all": [nn.Linear(3, 3)]}, 2.0

    def forward(self, x, *, values=0.0):
        penalty = sum((+w).sum() for _, w in nn.walk(self, of=nn.Parameter))
        return self.layers["all"][0](x) * self.scale + penalty + values


def test_it_is_traced_once_and_still_guards_the_module():
    model = Scaled().build(seed=0)

    def step(x):
        return adapted_loss(model, dict(nn.walk(model)), x).backward()[model.layers["all"][0].bias]

    fast = nn.compile(step)
    for rows in (5, 4, 5):
        assert_allclose(fast(X[:rows]), step(X[:rows]), rtol=1e-4)
        nn.visitors.copy_into(Scaled().build(seed=rows), model)
    assert fast.traces == 1
    model.scale = 3.0
    assert_allclose(fast(X), step(X), rtol=1e-4)
    assert_allclose(nn.call(model, {}, X, values=1.0).numpy(), model(X).numpy() + 1, rtol=1e-6)


def test_no_other_thread_sees_the_values():
    model, seen = mlp(), []

    class Look(nn.Module):
        def forward(self, x):
            thread = threading.Thread(target=lambda: seen.append(model[0].bias.numpy()))
            thread.start()
            thread.join()

    model.append(Look())
    nn.call(model, {"0.bias": np.ones(3)}, X)
    assert_array_equal(seen[0], mlp()[0].bias.numpy())


def test_a_tie_holds():
    model = mlp()
    model[2].weight = model[0].weight
    expected, w = model.copy(), nn.eye(3)
    expected[0].weight.assign(w)
    for values in ({"2.weight": w}, {"0.weight": w, "2.weight": w}):
        assert_array_equal(nn.call(model, values, X).numpy(), expected(X).numpy())
    with pytest.raises(StructureError, match="are tied"):
        nn.call(model, {"0.weight": w, "2.weight": +w * 2}, X)


@pytest.mark.parametrize("wrap", [lambda f: f, nn.compile], ids=["uncompiled", "compiled"])
def test_writes_are_dropped_unless_a_buffer_is_given_and_streams_advance(wrap):
    model, expected = (mlp(nn.BatchNorm1d(3), nn.Dropout()) for _ in range(2))
    mean = nn.Buffer.of(np.zeros(3))
    run = wrap(lambda x: nn.call(model, {"2.running_mean": mean, "2.running_var": nn.ones(3)}, x))
    for _ in range(2):
        assert_allclose(run(X).numpy(), expected(X).numpy(), atol=1e-5)
    assert_allclose(mean, expected[2].running_mean, atol=1e-6)
    assert not nn.visitors.diff(model, mlp(nn.BatchNorm1d(3), nn.Dropout()))


class Helper:
    def __init__(self, layer):
        self.layer = layer

    def __call__(self, x):
        return self.layer(x)


@pytest.mark.parametrize("hold", [lambda m: m.forward, partial, nn.recompute, nn.compile, Helper])
def test_what_holds_a_part_of_the_module_sees_the_values(hold):
    layer = nn.Linear(3, 3, bias=False).build()
    model = nn.Sequential(layer, hold(layer))
    assert_allclose(nn.call(model, {"0.weight": 2 * nn.eye(3)}, X).numpy(), 4 * X)


def test_a_closure_over_a_part_is_refused():
    layer = nn.Linear(3, 3).build()
    with pytest.raises(StructureError, match="closes over"):
        nn.call(nn.Sequential(layer, lambda x: layer(x)), {}, X)


@pytest.mark.parametrize(
    ("values", "error", "words"),
    [
        ({"0.wieght": nn.eye(3)}, ArgumentError, "did you mean '0.weight'"),
        ({"0": nn.eye(3)}, ArgumentError, "no parameter or buffer"),
        ({"0.bias": nn.ones(1)}, ShapeError, r"'0.bias' to have shape \(3,\), got \(1,\)"),
        ({"0.bias": nn.ones(3, "int64")}, DTypeError, "got int64"),
        ([nn.eye(3)], DTypeError, "a dict from names to tensors"),
    ],
)
def test_bad_values_are_refused(values, error, words):
    with pytest.raises(error, match=words):
        nn.call(mlp(), values, X)


def test_an_empty_module_runs_if_all_its_values_are_given():
    layer = nn.Linear(3, 3)
    assert_array_equal(nn.call(layer, {"weight": np.eye(3), "bias": np.zeros(3)}, X), X)
    with pytest.raises(nn.errors.EmptyFieldError, match=r"Linear\.bias"):
        nn.call(layer, {"weight": np.eye(3)}, X)
