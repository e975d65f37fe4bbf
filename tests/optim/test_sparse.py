"""Gradients that are kept as rows, from the backward pass to the optimizer."""

import pickle
import tracemalloc

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from nnkit.ops.row_sparse import RowSparseGradient
from nnkit.optim import SGD, Adam, AdamW
from tests.cuda.conftest import cuda, fake_cuda, install  # noqa: F401 (fixtures)
from tests.helpers import Holder, assert_close, assert_equal, fingerprint

IDS = np.array([[7, 2, 7, 0], [2, 7, 4, 0]])  # repeats, padding and the last row
TOUCHED = [2, 4, 7]


def table(sparse=True, rows=8, dtype="float32"):
    return nn.Embedding(rows, 3, padding_idx=0, sparse=sparse).to(dtype).build(0)


def gradients(model, ids=IDS, factor=1.0):
    return ((model(ids).to("float32") + 1).square().sum() * factor).backward()


@pytest.fixture(params=["native", "compiled", "plain"])
def way(request, monkeypatch):
    if request.param == "plain":
        monkeypatch.setenv("NNKIT_JIT", "0")
    return nn.compile if request.param == "compiled" else lambda function: function


@pytest.mark.parametrize("count", [0, 1, 2, 5, 40])
def test_merging_keeps_the_matrix_and_lists_each_row_once(count):
    rng = np.random.default_rng(count)
    indices, values = rng.integers(0, 7, count), rng.integers(1, 9, (count, 2)).astype("float32")
    rows = RowSparseGradient(nn.tensor(indices), nn.tensor(values), 7).without(3)
    merged = rows.merged()
    assert_equal(merged.dense(), rows.dense())
    present = sorted(set(indices.tolist()) - {3})
    assert merged.indices.tolist() == [-1] * (len(merged.indices) - len(present)) + present


@pytest.mark.parametrize(
    ("use", "stays_sparse"),
    [
        (lambda model: gradients(model) * 3 / nn.tensor(2.0), True),
        (lambda model: gradients(model) + gradients(model, IDS[:, :2]), True),
        (lambda model: model(IDS).sum().backward(into=gradients(model)), True),
        (lambda model: (model(IDS) * model(IDS[::-1])).sum().backward(), True),
        (lambda model: nn.recompute(model)(IDS).square().sum().backward(), True),
        (lambda model: gradients(model) * nn.tensor([1.0, 2.0, 3.0]), False),
        (lambda model: gradients(model) + model.weight.sum().backward(), False),
        (lambda model: (model(IDS) @ model.weight.T).sum().backward(), False),
        (lambda model: (model.weight[1:3].sum() * model(IDS)).sum().backward(), False),
        (lambda model: (model(IDS).sum() * model.weight[1:3]).sum().backward(), False),
    ],
)
def test_a_store_gives_the_dense_values(use, stays_sparse):
    sparse, dense = table(), table(sparse=False)
    grads, expected = use(sparse), use(dense)
    assert isinstance(grads.stored(sparse.weight), RowSparseGradient) == stays_sparse
    assert_close(grads[sparse.weight], expected[dense.weight])
    assert_close(grads.norm(), expected.norm())


def test_rows_differentiate_again_and_pass_through_other_ops():
    model = table()
    slope = nn.grad((model(IDS) ** 2).sum(), model.weight, create_graph=True)
    assert_equal(nn.grad(slope.sum(), model.weight)[:, 0], [0, 0, 4, 0, 2, 0, 0, 6])
    grads = nn.functional.embedding(IDS, model.weight * 2, sparse=True).sum().backward()
    assert_equal(grads[model.weight][:, 0], [4, 0, 4, 0, 2, 0, 0, 6])


def test_accumulated_rows_stay_bounded_and_can_be_pickled():
    model, total = table(dtype="bfloat16"), nn.Gradients()
    for _ in range(300):
        model(IDS).sum().backward(into=total)
    model, total = pickle.loads(pickle.dumps((model, total)))
    assert len(total.stored(model.weight).indices) <= 9
    assert_equal(total[model.weight][:, 0], [0, 0, 600, 0, 300, 0, 0, 900])


def test_rows_cross_into_and_out_of_compiled_functions():
    models = [table(), table()]
    for model, wrap in zip(models, (nn.compile, lambda function: function), strict=True):
        optimizer = SGD(model, 0.1, weight_decay=1.0, touched_rows_only=True)
        differentiate, step = wrap(gradients), wrap(optimizer.step)
        for ids in (IDS, IDS // 2):
            step(differentiate(model, ids))
    assert_close(models[0].weight, models[1].weight)
    assert_equal(models[0].weight[5], table().weight[5])


def test_by_default_the_result_is_the_dense_one(mode):
    def trained(model):
        optimizer = AdamW(model, 0.1, clip_norm=1.0)
        step = mode(lambda ids: optimizer.step(gradients(model, ids)))
        step(IDS), step(IDS // 2)
        return fingerprint([model, optimizer])

    assert trained(table()) == trained(table(sparse=False))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_touched_rows_move_as_dense_ones_and_others_stay(dtype, way):
    models = [table(dtype=dtype), table(dtype=dtype)]
    start = models[0].weight.detach()
    for model, chosen in zip(models, (True, False), strict=True):
        groups = {"weight": {"touched_rows_only": chosen}}
        optimizer = AdamW(model, 0.001, weight_decay=1.0, clip_norm=1.0, groups=groups)
        step = way(lambda m=model, o=optimizer: o.step((m(IDS).to("float32") * 2).sum().backward()))
        for _ in range(30):  # each is too small for bfloat16 alone
            step()
    assert_close(models[0].weight[TOUCHED], models[1].weight[TOUCHED])
    assert (models[0].weight[TOUCHED] != start[TOUCHED]).any(1).all()
    assert_equal(models[0].weight[[0, 1, 3, 5, 6]], start[[0, 1, 3, 5, 6]])


def test_a_batch_of_padding_alone_moves_no_row(way):
    model = table()
    optimizer = AdamW(model, 0.001, weight_decay=1.0, clip_norm=1.0, touched_rows_only=True)
    way(lambda ids: optimizer.step(gradients(model, ids)))(IDS * 0)
    assert_equal(model.weight, table().weight)


@pytest.mark.parametrize("failure", ["raise", "skip", "overflow"])
def test_a_failed_step_writes_no_row(failure, way):
    model = Holder(table=table(), late=nn.Parameter.of(65504.0, "float16"))
    policy = "skip" if failure == "skip" else "raise"
    optimizer = SGD(model, 100.0, 0.9, touched_rows_only=True, on_nonfinite=policy)
    step = way(lambda x: optimizer.step(((model.table(IDS) * x).sum() - model.late).backward()))
    before = fingerprint([model, optimizer])[0]
    if failure == "skip":
        step(nn.tensor(np.nan))
    else:
        with pytest.raises(errors.Error, match="'late'" if failure == "overflow" else "'table"):
            step(nn.tensor(1.0 if failure == "overflow" else np.nan))
    after = fingerprint([model, optimizer])[0]
    changed = [name for name in before if before[name] != after[name]]
    assert changed == (["1.steps", "1.skipped"] if failure == "skip" else [])


def test_a_step_neither_copies_nor_passes_over_the_table(way):
    model = table(rows=40_000)
    optimizer = Adam(model, touched_rows_only=True, clip_norm=1.0)
    step = way(lambda ids: optimizer.step(gradients(model, ids)))
    step(IDS), step(IDS)
    _kept = model(IDS)  # its record must not hold the table
    address = model.weight._data.ctypes.data
    tracemalloc.start()
    step(IDS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < model.weight.nbytes / 10
    assert model.weight._data.ctypes.data == address
    if hasattr(step, "explain"):
        steps = step.explain().partition("\nstep 0")[2].splitlines()
        whole = [line for line in steps if "40000" in line]
        assert len(whole) == 3
        assert all("put" in line and "-> over" in line for line in whole)


def test_touched_rows_on_a_gpu(cuda):  # noqa: F811
    models = [table(dtype="bfloat16"), table(dtype="bfloat16").to(cuda)]
    for model in models:
        Adam(model, 0.1, touched_rows_only=True).step(gradients(model))
    assert models[1].weight.device == cuda
    assert_close(models[1].weight, models[0].weight)
