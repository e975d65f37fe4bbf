"""`vmap`, `jvp` and `scan`: every row of the op table, and how they compose."""

from typing import NamedTuple

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from tests.autograd.op_table import ROWS, as_leaves, upstream_for
from tests.autograd.test_op_table import DIFFERENTIABLE, assert_all_close, for_rows
from tests.helpers import Classifier, assert_close, assert_equal


def normal(*shape, seed=0):
    return nn.tensor(np.random.default_rng(seed).normal(size=shape), "float64", requires_grad=True)


def looped(function, in_axes=0):
    def run(*stacks):
        axes = [0] * len(stacks) if in_axes == 0 else in_axes
        count = next(len(x) for x, axis in zip(stacks, axes, strict=True) if axis == 0)
        pairs = list(zip(stacks, axes, strict=True))
        return nn.stack(
            [function(*(x if a is None else x[n] for x, a in pairs)) for n in range(count)]
        )

    return run


def gradients_for(loss, *trees):
    return nn.grad(loss, [x for _, x in nn.walk([*trees]) if x.requires_grad])


def with_gradients(function, *operands):
    result = function(*operands)
    wrt = [x for x in operands if x.requires_grad] if result.requires_grad else []
    return [result, *(nn.grad(result, wrt, upstream=upstream_for(result.shape)) if wrt else [])]


def examples(row):
    """Two of each operand. Integers stay valid, since they only change places."""
    return [
        np.stack([x, x * 0.9375 if x.dtype.kind == "f" else np.flip(x)]) for x in row.operands()
    ]


@for_rows([x for x in ROWS if not x.random])
def test_each_op_under_vmap_matches_a_loop(row):
    stacks = examples(row)
    count = len(stacks)
    choices = [(0,) * count] + [
        (None,) * n + (0,) + (None,) * (count - 1 - n) for n in range(count)
    ]
    for axes in dict.fromkeys(choices):
        operands = as_leaves(
            [x if a == 0 else x[0] for x, a in zip(stacks, axes, strict=True)], "float64"
        )
        results = with_gradients(nn.vmap(row.ours, axes), *operands)
        expected = with_gradients(looped(row.ours, axes), *operands)
        assert [x.dtype for x in results] == [x.dtype for x in expected]
        assert_all_close(results, expected, 1e-9)


@for_rows([x for x in ROWS if x.random])
def test_each_example_gets_its_own_draws(row):
    operands = as_leaves([np.stack([x] * 8) for x in row.operands()], "float64")
    nn.seed(0)
    results, alone = nn.vmap(row.ours)(*operands), row.ours(*(x[0] for x in operands))
    assert (results.shape, results.dtype) == ((8, *alone.shape), alone.dtype)
    assert (results != results[0]).any()


@for_rows(DIFFERENTIABLE)
def test_each_op_under_jvp_matches_finite_differences(row):
    given = row.tensors()
    places = [n for n, x in enumerate(given) if x.is_floating]

    def function(*floats):
        nn.seed(0)
        operands = dict(enumerate(given)) | dict(zip(places, floats, strict=True))
        return row.ours(*operands.values())

    points = [given[n].detach() for n in places]
    directions = [normal(*x.shape, seed=n).detach() for n, x in enumerate(points)]
    value, slope = nn.jvp(function, points, directions)
    high, low = (
        function(*(x + step * v for x, v in zip(points, directions, strict=True)))
        for step in (1e-6, -1e-6)
    )
    assert_equal(value, function(*points))
    assert_close(slope, (high - low) / 2e-6, 1e-5, 1e-6)
    assert [value.requires_grad, slope.requires_grad] == [False, False]


class Pair(NamedTuple):
    first: object
    second: object


def test_axes_and_containers(mode):
    def function(pair, scale, *, shift):
        return {"sum": pair.first + pair.second * scale + shift, "same": [scale * nn.ones(1), None]}

    x, y, shift = normal(3, 4).detach(), normal(4, 3).detach(), np.arange(3, dtype="float32")
    mapped = nn.vmap(function, (Pair(0, -1), None), {"sum": 1, "same": None})
    result = mode(mapped)(Pair(x, y), 2, shift=shift)
    assert_close(result["sum"], x.T + 2 * y + shift)
    assert (result["same"][0].tolist(), result["same"][1]) == ([2], None)


def test_the_transforms_nest(mode):
    weight = normal(4, 4)

    def energy(x):
        _, ys = nn.scan(lambda h, x: ((h @ weight + x).tanh(),) * 2, nn.zeros(4, "float64"), x)
        return ys.square().sum()

    def curvature(x, v):
        return nn.jvp(lambda x: nn.grad(energy(x), x, create_graph=True), (x,), (v,))[1]

    def penalty(over, xs, vs):
        total = over(lambda x: over(lambda v: curvature(x, v))(vs))(xs).square().sum()
        return [total, nn.grad(total, weight)]

    xs, vs = normal(2, 5, 4).detach(), normal(3, 5, 4, seed=1).detach()
    assert_all_close(mode(penalty)(nn.vmap, xs, vs), penalty(looped, xs, vs), 1e-9)


def test_derivatives_of_any_order_pass_out_of_vmap():
    def gradients(x, weight):
        y = nn.vmap(lambda row: (weight @ row).sin() * row.detach().sum())(x)
        return nn.concatenate([g.flatten() for g in nn.grad(y.sum(), [weight], create_graph=True)])

    x = normal(3, 4).detach()
    assert nn.gradcheck(lambda weight: gradients(x, weight), normal(2, 4))


def test_per_sample_gradients(mode):
    model = nn.Sequential(nn.Embedding(7, 4), nn.LayerNorm(4), nn.Linear(4, 3)).build(0)
    ids = np.array([[1, 6], [2, 2], [0, 5]])

    def gradients(row):
        return model(row).square().sum().backward()

    each = mode(lambda ids: [*nn.vmap(gradients)(ids).values()])(ids)
    for n, row in enumerate(ids):
        assert_all_close([x[n] for x in each], gradients(row).values(), 1e-5)


def test_a_shared_weight_gets_one_product_and_one_scatter():
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 9)).build(0)
    step = nn.compile(lambda ids: gradients_for(nn.vmap(model)(ids).square().sum(), model))
    ids = np.arange(55).reshape(11, 5) % 7
    assert_all_close(step(ids), gradients_for(model(ids).square().sum(), model), 1e-5)
    assert "[11, 9, 4]" not in step.explain()
    assert "[11, 7, 4]" not in step.explain()


LAYERS = {
    "convolution": lambda: nn.Sequential(nn.Conv1d(5, 4, 3), nn.MaxPool1d(2), nn.GroupNorm(2, 4)),
    "attention": lambda: nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True),
    "recurrence": lambda: nn.GRU(8, 4),
    "quantized": lambda: nn.Linear(8, 4).quantize("int8"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_under_vmap_take_one_trace(name):
    layer = LAYERS[name]().build(0)

    def run(over, x):
        y = over(lambda x: layer(x)[0])(x)
        loss = y.sin().sum()
        return [y, nn.grad(loss, x, retain_graph=True), *gradients_for(loss, layer)]

    compiled = nn.compile(run)
    for shape in [(4, 6, 5, 8), (5, 7, 5, 8)]:
        x = nn.tensor(normal(*shape).detach(), "float32", requires_grad=True)
        assert_all_close(compiled(nn.vmap, x), run(looped, x), 1e-4)
    assert compiled.traces == 1


def test_a_result_that_is_not_used_gives_no_gradient(mode):
    first, second = nn.Linear(2, 2).build(0), nn.Linear(2, 2).build(1)

    def counts(x):
        mapped = nn.vmap(lambda x: (first(x), second(x)))(x)
        _, scanned = nn.scan(lambda _, x: (None, (first(x), second(x))), None, x)
        return [len(y[0].sum().backward()) for y in (mapped, scanned)]

    assert mode(counts)(nn.ones((5, 2))) == [2, 2]


def test_a_freed_graph_stays_freed():
    layer = nn.Linear(2, 1).build(0)
    losses, _ = nn.vmap(lambda x: (y := layer(x).sum(), y.backward()))(nn.ones((3, 2)))
    with pytest.raises(errors.GradientError, match="retain_graph"):
        (losses.sum() + layer.bias.sum()).backward()


@pytest.mark.parametrize(
    "transform", [nn.vmap, lambda f: lambda x: nn.scan(lambda _, x: (None, f(x)), None, x)[1]]
)
def test_checks_callbacks_pauses_and_draws(transform, mode):
    table = nn.Embedding(5, 2).build(0)
    lookup = mode(transform(lambda n: table(n) * 2))
    assert_equal(lookup(np.array([4, 0, 1, 2])), table.weight[[4, 0, 1, 2]] * 2)
    with pytest.raises(errors.OutOfRangeError, match="1000000000"):
        lookup(np.array([4, 10**9, 7, 2]))

    x = normal(4, 3).detach()
    assert_equal(mode(transform(nn.sort))(x), np.sort(x.numpy()))
    assert_equal(mode(transform(lambda x: nn.callback(np.sort, x, x)))(x), np.sort(x.numpy()))

    dropout, ones = nn.Dropout().build(0), nn.tensor(np.ones((4, 64)), requires_grad=True)
    dropped = mode(lambda x: [y := transform(dropout)(x), nn.grad(y.sum(), x)])
    (first, gradient), (second, _) = dropped(ones), dropped(ones)
    assert_equal(first, gradient)
    assert len({tuple(row) for row in [*first.tolist(), *second.tolist()]}) == 8


@pytest.mark.parametrize("reverse", [False, True])
def test_a_compiled_scan_is_one_node_with_the_loops_results(reverse):
    model, dropout = Classifier().build(0).eval().to("float64"), nn.Dropout()
    (_, weight), *_ = nn.walk(model, of=nn.Parameter)

    def step(carry, x):
        state = (carry["state"] * weight.sum() + dropout(x[0]) * x[1]).sin()
        return {"count": carry["count"] + 1, "state": state}, (state.sum(), carry["count"])

    def run(first, x):
        xs = x, nn.arange(x.shape[0]) / x.shape[0]
        last, ys = nn.scan(step, {"state": first, "count": 0}, xs, reverse=reverse)
        total = ys[0].square().sum() + last["state"].sum()
        gradients = nn.grad(total, [first, x, weight], create_graph=True)
        second = nn.grad(sum(g.square().sum() for g in gradients), [first, x, weight])
        return [last["state"], last["count"], *ys, *gradients, *second]

    compiled = nn.compile(run)
    for length in (5, 40, 9):
        results = []
        for function in (compiled, run):
            dropout.reset(length)
            results.append(function(normal(4, 3), normal(length, 4, 3)))
        assert_all_close(*results, 1e-8)
    assert compiled.traces == 1
    assert compiled.explain().count(" = scan(") in range(3, 9)


@pytest.mark.parametrize("length", [0, 1, 6])
def test_a_scan_with_no_sequence(length, mode):
    doubled = mode(lambda x: nn.scan(lambda x, _: (x * 2, x), x, length=length))
    last, ys = doubled(nn.ones(2))
    assert_equal(last, [2**length] * 2)
    assert_equal(ys, 2.0 ** np.arange(length)[:, None] * np.ones(2))


def test_a_gradient_that_a_step_takes_is_of_that_step_alone(mode):
    weight = nn.Parameter.of(2.0)

    def step(carry, x):
        q, p = carry
        force, own = nn.grad(q * p * x * weight, [q, weight], create_graph=True)
        return (q := q + p, p - force * q), own

    def run(q):
        _, ys = nn.scan(step, (q, q), nn.ones(2) * weight)
        return ys, nn.grad(ys[0], q)

    ys, gradient = mode(run)(nn.tensor(1.0, requires_grad=True))
    assert (ys.tolist(), gradient.item()) == ([2, -28], 4)


def test_a_scan_under_vmap_draws_for_each_example_and_step(mode):
    dropout = nn.Dropout().build(0)
    run = mode(nn.vmap(lambda xs: nn.scan(lambda _, x: (None, dropout(x)), None, xs)[1]))
    drawn = nn.stack([run(nn.ones((3, 2, 64))) for _ in range(2)])
    assert len({tuple(row) for row in drawn.reshape(-1, 64).tolist()}) == 12


@pytest.mark.parametrize("wrap", [lambda function: function, nn.compile])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_arrays_adapt_to_the_tensors_that_they_meet(wrap, dtype):
    model, x = nn.Linear(4, 3).build(0).to(dtype), np.random.default_rng(0).normal(size=(5, 4))
    mapped = wrap(nn.vmap(lambda row: model(row * 3)))(x)
    _, scanned = wrap(lambda x: nn.scan(lambda _, row: (None, model(row * 3)), None, x))(x)
    total, _ = wrap(lambda x: nn.scan(lambda c, x: (c + x, None), nn.zeros((), dtype), x))(x[:1, 0])
    assert mapped.dtype == scanned.dtype == dtype
    assert total.item() == x[0, 0].astype(dtype)
    assert_all_close([mapped, scanned], [model(x * 3)] * 2, 10 * np.finfo(dtype).eps)


def test_a_sparse_batch_goes_by_its_samples():
    layer, batch = nn.SparseLinear(9, 3).build(0), nn.SparseBatch([[1, 2, -1], [0, 8, 8]], 9)
    assert_close(nn.vmap(layer)(batch), layer(batch))
    assert_close(nn.scan(lambda _, x: (None, layer(x)), None, batch)[1], layer(batch))


def test_a_shared_argument_arrives_as_it_is():
    shared, seen = nn.Gradients(), []
    nn.vmap(lambda store, x: seen.append(store) or x, (None, 0))(shared, nn.ones(2))
    assert seen[0] is shared


def test_jvp_sees_into_compiled_functions_and_custom_ops():
    doubled = nn.custom_op(lambda x: x.numpy() * 2, lambda g, out, x: g * 2)
    cut = nn.custom_op(lambda x: x, lambda g, out, x: nn.zeros_like(x))
    for function, slope in [(nn.compile(nn.square), 2), (doubled, 2), (cut, 0)]:
        assert_equal(nn.jvp(function, (ONES,), (ONES,))[1], ONES * slope)


def test_jvp_takes_a_constant_beside_a_gradient(mode):
    def function(x):
        return nn.grad((x**3).sum(), x, create_graph=True), nn.ones(1)

    _, (slope, constant) = mode(lambda x: nn.jvp(function, (x,), (x,)))(ONES)
    assert_equal(slope, ONES * 6)
    assert_equal(constant, [0])


IN_NUMPY = nn.custom_op(nn.square, lambda g, out, x: 2 * x * g.numpy())
ONES = nn.ones((3, 2))
MISTAKES = {
    "expected 3 examples": lambda: nn.vmap(nn.add)(ONES, ONES[:2]),
    "give None in in_axes": lambda: nn.vmap(nn.add)(ONES, 2),
    "in_axes to be like a tuple of 2": lambda: nn.vmap(nn.add, (0,))(ONES, ONES),
    "in_axes leaves none": lambda: nn.vmap(nn.exp, None)(ONES),
    "axis 2 of an argument": lambda: nn.vmap(nn.exp, 2)(ONES),
    "out_axes is None": lambda: nn.vmap(nn.exp, 0, None)(ONES),
    "value cannot be read": lambda: nn.vmap(lambda x: x if x[0] > 0 else -x)(ONES),
    "call eval": lambda: nn.vmap(nn.BatchNorm1d(1).build())(ONES[..., None]),
    "tuples of primals": lambda: nn.jvp(nn.exp, ONES, ONES),
    "a tangent of shape": lambda: nn.jvp(nn.exp, (ONES,), (ONES[0],)),
    "the tangents to be like": lambda: nn.jvp(nn.exp, (ONES,), (ONES, ONES)),
    "floating primals": lambda: nn.jvp(nn.exp, (nn.arange(2),), (ONES[0],)),
    "create_graph=True": lambda: nn.jvp(lambda x: nn.grad((x**3).sum(), x), (ONES,), (ONES,)),
    "apply tensor ops to g": lambda: nn.jvp(IN_NUMPY, (ONES,), (ONES,)),
    "one length": lambda: nn.scan(lambda c, x: (c, x), 0, (ONES, ONES[:2])),
    r"return \(carry, y\)": lambda: nn.scan(lambda c, x: c, 0, ONES),
    "keep shape": lambda: nn.scan(lambda c, x: (c + x, x), 0.0, ONES),
    "stay int64": lambda: nn.scan(lambda c, x: (c + x[0], x), 0, ONES),
    "next carry to be like": lambda: nn.scan(lambda c, x: ((c, c), x), 0, ONES),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(message):
    with pytest.raises(errors.Error, match=message):
        MISTAKES[message]()
    assert_equal(nn.vmap(nn.sum)(ONES), [2, 2, 2])
