"""`nn.callback` acts in a compiled function as it does in a plain call, or raises."""

import pickle
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import special

import nnkit as nn
from nnkit import errors
from nnkit.core.modes import tracing
from nnkit.core.tracing import Trace
from nnkit.graph.ir import CALLBACK, INPUT, Node, constant
from nnkit.graph.sizes import Symbols
from tests.helpers import Holder, assert_close

bessel = nn.custom_op(
    lambda x: nn.callback(special.i0, x, x), lambda g, out, x: g * nn.callback(special.i1, x, x)
)


def assert_it_differentiates(mode, device):
    @mode
    def slope(x):
        return nn.grad(bessel(x).sum(), x)

    for values in ([0.5, -2.0], [1.0, 2.0, 3.0]):
        result = slope(nn.tensor(values, device=device, requires_grad=True))
        assert result.device == device
        assert_close(result, special.i1(values))
    assert getattr(slope, "traces", 1) == 1


def assert_an_exception_keeps_its_place(mode, device, error):
    state, log = Holder(a=nn.Buffer.of([0.0, 0.0]), b=nn.Buffer.of([0.0, 0.0])).to(device), []

    def picky(a):
        if a[0] == 2:
            raise error
        return a

    @mode
    def step():
        state.a.assign(state.a + 1)
        state.b.assign(nn.callback(picky, state.a, state.a))
        state.a.assign(state.a + 0)
        nn.callback(lambda a: log.append(a.tolist()) or 0, 0, state.b)

    step()
    with pytest.raises(type(error)) as caught:
        step()
    assert caught.value is error
    assert (state.a.tolist(), state.b.tolist()) == ([2, 2], [1, 1])
    step()
    assert log == [[1, 1], [3, 3]]


def test_it_differentiates_in_a_custom_op(mode):
    assert_it_differentiates(mode, "cpu")


@pytest.mark.parametrize("error", [KeyError("mine"), KeyboardInterrupt()])
def test_an_exception_keeps_its_place_among_writes(mode, error):
    assert_an_exception_keeps_its_place(mode, "cpu", error)


def test_it_has_no_gradient_of_its_own():
    x = nn.tensor([1.0], requires_grad=True)
    with pytest.raises(errors.GradientError, match=r"i0 has no gradient.*x\.detach\(\)"):
        nn.callback(special.i0, x, x).sum().backward()
    with pytest.raises(errors.GradientError, match="i1 has no gradient"):
        nn.grad(nn.grad(bessel(x).sum(), x, create_graph=True).sum(), x)
    assert_close(nn.grad((x * nn.callback(special.i0, x, x.detach())).sum(), x), special.i0([1]))


@pytest.mark.parametrize(
    ("returned", "dtype", "message"),
    [
        (np.ones(3), "float32", r"return shape \(2,\), as like has; got \(3,\)"),
        (1.0, "float32", r"got \(\)"),
        (np.ones(2), "int64", "one array of int64, as like has; got float64"),
        (np.ones(2, complex), "float32", "got complex128"),
        (None, "float32", "got NoneType"),
        ((1.0, 2.0), "float32", "got tuple"),
        (np.full(2, 1e300), "float32", "does not fit float32"),
    ],
)
def test_a_result_that_does_not_fit_is_refused(returned, dtype, message, mode):
    with pytest.raises(nn.Error, match=message):
        mode(lambda x: nn.callback(lambda: returned, x))(nn.zeros(2, dtype))


def test_no_array_is_shared(mode):
    kept, x = [], nn.tensor([1.0, 2.0])

    def spoil(a):
        a += 1
        kept.append(a)
        return a

    run = mode(lambda x: [nn.callback(spoil, x, x), nn.callback(spoil, x, x)])
    results = run(x)
    run(x * 9)
    assert [a.tolist() for a in kept[:2]] == [[2, 3]] * 2
    kept[0][:] = 0
    assert [y.tolist() for y in (x, *results)] == [[1, 2], [2, 3], [2, 3]]


def test_each_call_runs_once_and_in_order_and_sees_outside_state(mode):
    counter, log, settings = iter(range(9)), [], {"scale": 1}

    def draw(*_):
        log.append(next(counter) * settings["scale"])
        return log[-1]

    @mode
    def run(x):
        first = nn.callback(draw, 0)
        nn.callback(draw, 0, x[:0])
        nn.callback(lambda: np.zeros(0 * draw()), x[:0])
        return nn.callback(draw, 0), first

    assert [*map(int, run(nn.ones(2)))] == [3, 0]
    settings["scale"] = 10
    assert [*map(int, run(nn.ones(2)))] == [70, 40]
    assert log == [0, 1, 2, 3, 40, 50, 60, 70]
    assert getattr(run, "traces", 1) == 1


def test_another_function_is_noticed():
    settings = SimpleNamespace(fn=np.negative)
    run = nn.compile(lambda x: nn.callback(settings.fn, x, x))
    assert run(nn.tensor([3.0])).item() == -3
    settings.fn = np.square
    assert run(nn.tensor([3.0])).item() == 9


def test_captured_sizes_and_numbers_follow_the_call():
    @nn.compile
    def run(x, shift):
        size = x.shape[0]
        return nn.callback(lambda a: a[:size] * size + np.arange(size) + shift, x, x)

    for size, shift in [(2, 0.5), (5, 1.5)]:
        assert_close(run(nn.ones(size), shift), np.arange(size) + size + shift)
    assert run.traces == 1


def test_arguments_keep_their_dtypes(mode):
    seen = []
    run = mode(lambda *xs: nn.callback(lambda *ys: seen.extend(ys) or ys[0], xs[0], *xs))
    result = run(nn.ones(2, "bfloat16"), np.full(2, 0.1), 0.1, 7)
    assert [x.dtype.name for x in (result, *seen)] == [*["bfloat16"] * 2, *["float64"] * 2, "int64"]
    assert seen[1][0] == seen[2] == 0.1


def by_variable(x):
    for k in range(3):
        x = nn.callback(lambda a: a + k, x, x)  # noqa: B023
    return x


def by_container(x):
    options = {}
    for options["k"] in range(3):
        x = nn.callback(partial(lambda given, a: a + given["k"], options), x, x)
    return x


def by_argument(x):
    for k in range(3):
        x = nn.callback(np.add, x, x, k)
    return x


@pytest.mark.parametrize("function", [by_variable, by_container])
def test_a_value_that_changes_before_the_call_is_refused(function):
    with pytest.raises(errors.CompileError, match="pass the value as an argument"):
        nn.compile(function)(nn.ones(1))
    assert nn.compile(by_argument)(nn.ones(1)).item() == function(nn.ones(1)).item() == 4


@pytest.mark.parametrize("read", [nn.Tensor.numpy, nn.Tensor.detach, lambda x: x * 1])
def test_a_field_is_never_read_stale(read):
    field = nn.Buffer.of([0.0, 0.0])

    def step(is_passed):
        before = nn.callback(lambda: read(field), field)
        field.assign(field + 1)
        arguments = [lambda a: a, field, field] if is_passed else [lambda: read(field), field]
        return before, nn.callback(*arguments)

    with pytest.raises(errors.CompileError, match="pass the field as an argument"):
        nn.compile(step)(False)
    assert [x.tolist() for x in nn.compile(step)(True)] == [[1, 1], [2, 2]]


def test_a_field_is_not_assigned_behind_the_plan():
    field = nn.Buffer.of([0.0, 0.0])
    run = nn.compile(lambda: [nn.callback(lambda: field.assign(5) or 0, 0), field + 1])
    with pytest.raises(errors.CompileError, match=r"field.assign\(nn.callback\(fn, field\)\)"):
        run()
    assert field.tolist() == [0, 0]
    nn.compile(lambda: field.assign(nn.callback(lambda: np.full(2, 5), field)))()
    assert field.tolist() == [5, 5]


@pytest.mark.parametrize(
    ("mistake", "repair"),
    [
        (lambda x: np.median(x), lambda x: nn.callback(np.median, x[0], x)),
        (lambda x: np.median(nn.tensor(x)), lambda x: nn.callback(np.median, x[0], nn.tensor(x))),
    ],
)
def test_errors_about_numpy_lead_here(mistake, repair):
    x = np.array([1.0, 9.0, 2.0])
    with pytest.raises(errors.CompileError, match=r"nn.callback\(fn, like"):
        nn.compile(mistake)(x)
    assert nn.compile(repair)(x).item() == 2


def test_an_impure_built_in_goes_in_a_lambda():
    like = np.zeros(())
    with pytest.raises(errors.CompileError, match=r"nn.callback\(lambda: \.\.\., like\)"):
        nn.compile(lambda: nn.callback(time.time, like))()
    clock = nn.compile(lambda: nn.callback(lambda: time.time(), like))
    assert clock().item() <= time.time() <= clock().item()


def test_it_may_call_the_function_that_it_is_in():
    @nn.compile
    def total(x):
        rest = nn.callback(lambda a: total(a[1:]) if len(a) > 1 else 0, x[0], x)
        return rest + x[0]

    assert total(np.arange(5.0)) == 10


def test_the_graph_is_plain_data_and_the_node_takes_a_stack():
    trace = Trace(Symbols())
    with tracing(trace):
        x = nn.Tensor.wrap(trace.argument(Node(INPUT, shape=(4,), dtype=np.dtype("float64"))))
        graph = trace.graph([trace.read(nn.callback(lambda a: a[:2] * len(a), x[:2], x))])
    assert pickle.loads(pickle.dumps(graph)) == graph

    (node,) = (x for x in graph.nodes if x.primitive is CALLBACK)
    stack = np.arange(24.0).reshape(2, 3, 4)
    stacked = Node(CALLBACK, constant(stack), **node.params | {"stack": 2})
    result, returned = (np.empty(*x) for x in stacked.results)
    trace.failures[node.params["number"]].compute(result, returned, stack)
    assert returned.tolist() == [[True] * 3] * 2
    assert_close(result, stack[..., :2] * 4)
