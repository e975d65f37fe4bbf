"""Comparisons with PyTorch. They are skipped where it is not installed."""

import numpy as np
import pytest

import nnkit as nn
from nnkit import functional as F
from tests.autograd.op_table import ROWS, TEST_SIZES, as_leaves, upstream_for
from tests.helpers import assert_close, assert_equal, batch, fingerprint, training_step

torch = pytest.importorskip("torch")
stock = pytest.importorskip("safetensors.torch")


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
@pytest.mark.parametrize(
    ("sizes", "dtype", "tolerance"),
    [(TEST_SIZES, "float64", 1e-7), ({"m": 371, "n": 392, "k": 357}, "float32", 1e-4)],
    ids=["small", "large"],
)
def test_values_and_gradients(row, sizes, dtype, tolerance):
    arrays = [x.astype(dtype) if x.dtype.kind == "f" else x for x in row.operands(sizes)]
    result, *gradients = row.run(*as_leaves(arrays, dtype))
    operands = [torch.tensor(x) for x in arrays]
    operands = [x.double().requires_grad_() if x.is_floating_point() else x for x in operands]
    expected = row.theirs(*operands)
    assert (result.shape, result.is_floating) == (expected.shape, expected.is_floating_point())
    assert result.requires_grad == expected.requires_grad
    if row.random:
        return
    references = [expected.detach()]
    if gradients:
        wrt = [x for x in operands if x.requires_grad]
        references += torch.autograd.grad(expected, wrt, torch.tensor(upstream_for(expected.shape)))
    for ours, theirs in zip([result, *gradients], references, strict=True):
        assert_close(ours, theirs, tolerance, tolerance * float(theirs.double().abs().mean()))


def network(library):
    return library.Sequential(
        library.Linear(4, 8),
        library.LayerNorm(8),
        library.ReLU(),
        library.Dropout(0.5),
        library.Sequential(library.Linear(8, 8, bias=False), library.Tanh()),
        library.Linear(8, 3),
    ).eval()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_checkpoints_pass_both_ways(dtype, tmp_path):
    ours, theirs = network(nn).to(dtype).build(0), network(torch.nn).to(getattr(torch, dtype))
    ours.save(tmp_path / "ours")
    theirs.load_state_dict(stock.load_file(tmp_path / "ours"), strict=True)
    stock.save_file(theirs.state_dict(), tmp_path / "theirs")
    returned = network(nn).to(dtype)
    assert not nn.load(returned, tmp_path / "theirs").cast
    for _, original, copy in nn.walk(ours, returned):
        assert_equal(copy, original)
    assert (
        fingerprint(returned.reset().load_state_dict(theirs.state_dict()))[0]["0.weight"]
        == fingerprint(ours)[0]["0.weight"]
    )
    x = batch()[0]
    assert_close(returned.to("float32")(x), theirs.float()(torch.tensor(x)).detach(), 1e-5, 1e-5)


def test_a_float8_file_loads(tmp_path):
    stock.save_file({"w": torch.tensor([0.5, -448]).to(torch.float8_e4m3fn)}, tmp_path / "file")
    field = nn.Parameter((2,), nn.init.zeros)
    assert nn.load({"w": field}, tmp_path / "file").cast == ["w"]
    assert_equal(field, [0.5, -448])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True}),
        ("Adam", {"lr": 0.01, "weight_decay": 0.1}),
        ("AdamW", {}),
        ("AdamW", {"lr": 0.01, "betas": (0.0, 0.9), "eps": 1e-3, "weight_decay": 0.5}),
    ],
)
def test_optimizers_follow_the_same_path(name, settings, mode):
    torch.manual_seed(0)
    theirs = network(torch.nn).double()
    ours = network(nn).to("float64").load_state_dict(theirs.state_dict())
    step = mode(training_step(ours, getattr(nn.optim, name)(ours, **settings)))
    optimizer = getattr(torch.optim, name)(theirs.parameters(), **settings)
    for number in range(50):
        x, y = batch(number)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(theirs(torch.tensor(x).double()), torch.tensor(y))
        loss.backward()
        optimizer.step()
        assert_close(step(x, y), loss.detach(), 1e-9, 0)
    for key, weight in ours.state_dict().items():
        assert_close(weight, theirs.state_dict()[key], 1e-8, 1e-10)


@pytest.mark.parametrize("shape", [(4,), (5, 4), (5, 4, 3)])
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reduction": "none", "label_smoothing": 0.2},
        {"weight": [1.0, 2.0, 0.5, 4.0], "label_smoothing": 0.1},
    ],
)
def test_cross_entropy(shape, soft, options):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=shape)
    target = (
        rng.random(shape)
        if soft
        else np.asarray(rng.integers(0, 4, shape[:1][: len(shape) - 1] + shape[2:]))
    )
    if not soft and target.ndim:
        target[1] = -100
    ours, theirs = nn.tensor(logits, requires_grad=True), torch.tensor(logits, requires_grad=True)
    weight = {"weight": torch.tensor(options["weight"]).double()} if "weight" in options else {}
    expected = torch.nn.functional.cross_entropy(theirs, torch.tensor(target), **options | weight)
    expected.sum().backward()
    loss = F.cross_entropy(ours, target, **options)
    assert_close(loss, expected.detach(), 1e-12, 1e-12)
    assert_close(nn.grad(loss.sum(), ours), theirs.grad, 1e-12, 1e-12)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int64", "bool"])
def test_dlpack_shares_memory_both_ways(dtype):
    theirs = torch.zeros(2, 3, dtype=getattr(torch, dtype)).T
    ours = nn.from_dlpack(theirs)
    returned = torch.from_dlpack(ours)
    theirs[2, 0] = 1
    assert (ours.dtype.name, returned.dtype) == (dtype, theirs.dtype)
    assert float(ours[2, 0]) == float(returned[2, 0]) == 1
