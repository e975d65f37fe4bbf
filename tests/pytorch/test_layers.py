"""Each layer takes PyTorch's weights by name, and then gives PyTorch's numbers."""

import inspect

import numpy as np
import pytest

import nnkit as nn
from tests.autograd.op_table import upstream_for
from tests.helpers import assert_close
from tests.modules.layer_table import ROWS, differentiated, leaves

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's hints on speed


def twins(make, dtype):
    """Our layer and theirs, with the same values. None is left at 0 or 1, which hide mistakes."""
    torch.manual_seed(0)
    theirs = make(torch.nn)
    for tensor in theirs.state_dict().values():
        if tensor.is_floating_point():
            tensor += (torch.rand_like(tensor) - 0.5) * (tensor.abs().max() or 1) / 2
    arrays = {name: tensor.numpy() for name, tensor in theirs.state_dict().items()}
    return make(nn).to(dtype).load_state_dict(arrays), theirs.double()


def as_torch(array):
    return torch.tensor(array, requires_grad=array.dtype.kind == "f")


def expected_of(ours, theirs, inputs, options, call=None):
    """As `differentiated` gives them."""
    outputs = leaves((call or theirs)(*inputs, **options))
    parameters = [theirs.get_parameter(name) for name, _ in nn.walk(ours, of=nn.Parameter)]
    loss = sum((y * torch.tensor(upstream_for(y.shape))).sum() for y in outputs)
    gradients = torch.autograd.grad(loss, [*leaves(inputs), *parameters])
    return [x.detach() for x in (*outputs, *gradients)]


def assert_all_close(results, expected, tolerance):
    for ours, theirs in zip(results, expected, strict=True):
        assert_close(ours, theirs, tolerance, tolerance * max(float(theirs.abs().max()), 1))


def compare(row, dtype, tolerance, wrap=lambda function: function):
    """Two batches in training, then one in eval mode."""
    ours, theirs = twins(row.make, dtype)
    run = wrap(differentiated)
    for seed, training in enumerate([True, True, False]):
        ours.train(training), theirs.train(training)
        results = run(ours, *row.tensors(dtype, seed=seed))
        assert {x.dtype.name for x in results} == {dtype}
        expected = expected_of(ours, theirs, *row.arguments(as_torch, seed))
        assert_all_close(results, expected, tolerance)
        state, wanted = ours.state_dict(), theirs.state_dict()
        assert state.keys() == wanted.keys()
        assert_all_close(map(state.get, wanted), wanted.values(), tolerance)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_eager(row):
    compare(row, "float64", 1e-7 if "Hard" in row.name else 1e-10)  # PyTorch's 1/6 is float32


@pytest.mark.parametrize("row", [row for row in ROWS if row.compiles], ids=lambda row: row.name)
def test_compiled(row):
    compare(row, "float32", 2e-5, nn.compile)


def exported_layers():
    both = [name for name in nn.__all__ if name[0].isupper() and hasattr(torch.nn, name)]
    return [name for name in both if issubclass(getattr(nn, name), nn.Module)]


def test_every_layer_is_compared_compiled():
    tested_elsewhere = {"Module", "Sequential", "Dropout", "Dropout2d", "Embedding", "EmbeddingBag"}
    tested_elsewhere.add("CTCLoss")  # PyTorch's gradient is right only through a log-softmax
    compiled = {row.name.partition("(")[0] for row in ROWS if row.compiles}
    assert set(exported_layers()) - tested_elsewhere == compiled


@pytest.mark.parametrize("kind", sorted({row.name.partition("(")[0] for row in ROWS}))
def test_arguments_have_pytorchs_names_order_and_defaults(kind):
    def arguments(layer):
        left_out = {"self", "args", "kwargs", "device", "dtype", "min_value", "max_value", "mode"}
        found = inspect.signature(layer.__init__).parameters.values()
        return [
            (x.name, x.default.__name__ if inspect.isfunction(x.default) else x.default)
            for x in found
            if x.name not in left_out
        ]

    theirs = torch.nn.RNNBase if kind in ("LSTM", "GRU", "RNN") else getattr(torch.nn, kind)
    ours, expected = arguments(getattr(nn, kind)), arguments(theirs)
    if kind == "RNN":
        expected = [*expected[:3], ("nonlinearity", "tanh"), *expected[3:-1]]
    assert ours == ([*expected, ("divisor_override", None)] if kind == "AvgPool1d" else expected)


@pytest.mark.parametrize(
    "row", [row for row in ROWS if row.make(nn).num_parameters()], ids=lambda row: row.name
)
def test_default_initialization(row):
    torch.manual_seed(0)
    ours = [row.make(nn).build(seed).state_dict() for seed in range(60)]
    theirs = [row.make(torch.nn).state_dict() for _ in range(60)]
    for name in theirs[0]:
        a, b = (
            np.stack([np.asarray(state[name]) for state in states]) for states in (ours, theirs)
        )
        assert a.dtype == b.dtype
        error = 5 * b.std() / b.size**0.5 + 1e-7  # five standard errors
        assert abs(a.mean() - b.mean()) <= 1.5 * error, name
        assert abs(a.std() - b.std()) <= error, name
