"""Each repair that an error suggests is followed here, or beside the test of that error."""

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from nnkit.train import Batches, LossScale
from tests.helpers import assert_same_weights, fingerprint
from tests.train.runs import data, files, fit, loss, network

pytestmark = pytest.mark.usefixtures("plain")


def refused(advice):
    return pytest.raises(errors.Error, match=advice)


def test_a_smaller_batch_size():
    with refused("use a smaller batch_size"):
        Batches(np.arange(3), batch_size=4, drop_last=True)
    assert [x.tolist() for (x,) in Batches(np.arange(3), batch_size=2, drop_last=True)] == [[0, 1]]


def test_a_whole_pass_inside_an_epoch():
    def sums(batches, inner):
        return [int(x[0] + sum(y[0] for (y,) in inner(batches))) for (x,) in batches]

    with refused(r"iterate over \.whole\(\)"):
        sums(Batches(np.arange(3), batch_size=1), iter)
    assert sums(Batches(np.arange(3), batch_size=1), Batches.whole) == [3, 4, 5]


def test_arrays_as_arguments_and_padded_items():
    columns = {"x": [[1], [2, 3]], "y": [4, 5]}
    with refused("each as its own argument"):
        Batches(columns, batch_size=2)
    with refused("such as pad=0, or else collate="):
        next(iter(Batches(*columns.values(), batch_size=2)))
    (batch,) = Batches(*columns.values(), batch_size=2, pad=0)
    assert [part.tolist() for part in batch] == [[[1, 0], [2, 3]], [4, 5]]
    with refused("so leave out pad"):
        Batches(columns["x"], batch_size=2, pad=0, collate=np.concatenate)
    ((joined,),) = Batches(columns["x"], batch_size=2, collate=np.concatenate)
    assert joined.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("items", "pad", "advice", "repaired", "new_pad"),
    [
        ([(1,), (2, 3)], -1, "make a sequence a list", [[1], [2, 3]], -1),
        ([1, [2, 3]], -1, "reshape it in the data set", [[1], [2, 3]], -1),
        ([([1], 0), ([2, 3], 0)], (-1,), "write None for a part", None, (-1, None)),
        (
            [np.uint8([1]), np.uint8([2, 3])],
            -1,
            "wider dtype",
            [np.int16([1]), np.int16([2, 3])],
            -1,
        ),
    ],
)
def test_repairs_of_padding(items, pad, advice, repaired, new_pad):
    with refused(advice):
        next(iter(Batches(items, batch_size=2, pad=pad)))
    (batch,) = Batches(repaired or items, batch_size=2, pad=new_pad)
    assert batch[0].tolist() == [[1, -1], [2, 3]]


def test_a_decay_for_the_ema():
    with refused(r"ema=0\.999"):
        fit(ema=True)
    model = network().build(seed=0)
    own = nn.EMA(model, 0.999)
    assert_same_weights(fit(model, ema=0.999, callback=lambda _: own.update())[1].ema, own)


def test_a_dict_of_all_the_modules():
    body, _, head = parts = network().build(seed=0)
    options = {"optimizer": nn.optim.SGD(parts, lr=0.1)}
    options["loss"] = lambda _, x, y: loss(parts, x, y)
    with refused("make them from this model, or pass a dict of all the modules"):
        fit(body, **options)
    fit({"body": body, "head": head}, **options)
    assert_same_weights(parts, fit()[0])


def test_metrics():
    x, y = data()
    held_out = Batches(x, y, batch_size=9)
    for options, advice in [
        ({"metrics": {"accuracy": nn.train.accuracy}}, "pass validation="),
        ({"validation": (x, y)}, r"nn\.train\.Batches\(\*arrays, batch_size=\.\.\.\)"),
        ({"validation": held_out, "metrics": {"lr": nn.train.accuracy}}, "use another string"),
    ]:
        with refused(advice):
            fit(**options)
    with refused(r'such as \{"accuracy": nn\.train\.accuracy\}'):
        nn.train.evaluate(network(), held_out, [nn.train.accuracy])
    metrics = {"accuracy": nn.train.accuracy}
    model, run = fit(validation=held_out, metrics=metrics)
    expected = pytest.approx((model(x).numpy().argmax(axis=1) == y).mean())
    assert run.metrics["accuracy"] == expected
    assert nn.train.evaluate(model, held_out, metrics) == {"accuracy": expected}


def test_deleting_a_damaged_history(tmp_path):
    fit(epochs=1, folder=tmp_path)
    (tmp_path / "history.jsonl").write_text('{"step": ?\n')
    with refused("delete it to resume without it"):
        fit(folder=tmp_path)
    (tmp_path / "history.jsonl").unlink()
    (model, run), (expected, whole) = fit(folder=tmp_path), fit()
    assert (fingerprint(model), run.history) == (fingerprint(expected), whole.history[1:])


def test_another_folder_while_a_run_is_writing(tmp_path):
    def callback(run):
        with refused("stop it, or use another folder"):
            fit(epochs=1, folder=tmp_path / "first")
        if run.step == 1:
            fit(epochs=1, folder=tmp_path / "second")

    nn.seed(0)
    fit(epochs=1, folder=tmp_path / "first", callback=callback)
    assert files(tmp_path / "first")["history.jsonl"] == files(tmp_path / "second")["history.jsonl"]


def test_bfloat16_where_float16_overflows():
    x, y = data()

    def trained(dtype, **options):
        model = network().build(seed=0).to(dtype)
        options["loss"] = lambda model, x, y: loss(lambda x: model(x) * 1e6 / 1e6, x, y)
        return fit(model, Batches(x, y, batch_size=23), **options)[0]

    with refused("use bfloat16"):
        trained("float16", loss_scale=LossScale(2.0**-8))
    assert_same_weights(trained("bfloat16"), trained("float32"), rtol=0, atol=5e-3)
