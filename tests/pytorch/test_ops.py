import numpy as np
import pytest

import nnkit as nn
from nnkit import functional as F
from tests.autograd.op_table import ROWS, TEST_SIZES, as_leaves, upstream_for
from tests.helpers import assert_close

torch = pytest.importorskip("torch")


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


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_zeroing_an_exported_weight_reaches_no_copy_and_no_average(dtype):
    model = nn.Linear(2, 2).build(0).to(dtype)
    before, twin, ema = model.weight.tolist(), model.copy(), nn.EMA(model)
    torch.from_dlpack(model.weight.detach()).zero_()
    assert model.weight.tolist() == before
    with nn.no_grad():
        theirs = torch.from_dlpack(model.weight)
    later = model.copy()
    theirs.zero_()
    assert not model.weight.any()
    assert [x.weight.tolist() for x in (twin, ema.model, later)] == [before] * 3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int64", "bool"])
def test_dlpack_shares_memory_both_ways(dtype):
    theirs = torch.zeros(2, 3, dtype=getattr(torch, dtype)).T
    ours = nn.from_dlpack(theirs)
    returned = torch.from_dlpack(ours)
    theirs[2, 0] = 1
    assert (ours.dtype.name, returned.dtype) == (dtype, theirs.dtype)
    assert float(ours[2, 0]) == float(returned[2, 0]) == 1
