"""Items of unequal shapes, which are padded or collated."""

from collections import namedtuple
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nnkit as nn
from nnkit import errors
from nnkit import functional as F
from nnkit.train import Batches, evaluate, identity, split
from tests.helpers import assert_equal, assert_same_weights
from tests.train.runs import Graph, files, fit, graphs, node_loss, tagger, union
from tests.train.test_batches import KINDS, TABLE, DataSet, dense

pytestmark = pytest.mark.usefixtures("plain")

ROWS = [[], [1, 2, 3], [4], [], [], [5, 6]]


def lazily(items):
    return DataSet(items.__getitem__, len(items))


def batch_of(*arrays, **options):
    return next(iter(Batches(*arrays, batch_size=len(arrays[0]), **options)))


RAGGED = {
    "lists": lambda: ROWS,
    "arrays": lambda: [np.array(row) for row in ROWS],
    "tensors": lambda: [nn.tensor(row) for row in ROWS],
    "object array": lambda: np.array(ROWS, object),
    "series": lambda: pd.Series(ROWS, index=range(6, 0, -1)),
    "data set": lambda: lazily(ROWS),
}


@pytest.mark.parametrize("name", RAGGED)
@pytest.mark.parametrize("size", [1, 2, 4])
def test_every_kind_is_padded_to_the_longest_of_its_batch(name, size):
    whole = RAGGED[name](), np.arange(6)
    for arrays in (whole, split(*whole, fraction=0.2)[0]):
        for rows, positions in Batches(*arrays, batch_size=size, pad=-1.0):
            longest = max(len(ROWS[n]) for n in positions)
            assert rows.tolist() == [(ROWS[n] + [-1] * 3)[:longest] for n in positions]
            assert (rows.dtype, isinstance(rows, nn.Tensor)) == ("int64", name == "tensors")


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_data_of_one_shape_is_as_it_was(make, tmp_path):
    data = make(tmp_path)
    (padded,) = Batches(data, batch_size=10, pad=0)
    assert_equal(dense(padded[0]), TABLE)
    ((items,),) = Batches(data, range(10), batch_size=10, collate=list)
    for row, position in items:
        assert_equal(dense(row), TABLE[position])


@pytest.mark.parametrize("seed", range(5))
def test_every_axis_is_padded(seed):
    rng = np.random.default_rng(seed)
    images = [rng.normal(size=rng.integers(0, 4, 3)).astype("float16") for _ in range(4)]
    largest = np.max([x.shape for x in images], axis=0)
    widths = [[(0, n) for n in largest - x.shape] for x in images]
    (batch,) = batch_of(images, pad=-np.inf)
    assert batch.dtype == "float16"
    for found, image, width in zip(batch, images, widths, strict=True):
        assert np.array_equal(found, np.pad(image, width, constant_values=-np.inf))


def test_lists_that_are_ragged_within_an_item():
    documents = [[[1], [2, 3], []], [], [[4]]]
    with pytest.raises(errors.ShapeError, match=r"within an item.*pad=0"):
        batch_of(documents[:1])
    none = [0, 0]
    expected = [[[1, 0], [2, 3], none], [none] * 3, [[4, 0], none, none]]
    assert batch_of(documents, pad=0)[0].tolist() == expected


@pytest.mark.parametrize(
    ("items", "dtype", "shapes"),
    [
        ([[1], [], [0.5]], "float64", [(1, 1), (1, 0), (1, 1)]),
        ([[True], [2]], "int64", [(1, 1), (1, 1)]),
        ([1, 0.5], "float64", [(1,), (1,)]),
        (
            lazily([[], np.ones((2, 4), "float32"), [[1] * 4]]),
            "float32",
            [(1, 0, 4), (1, 2, 4), (1, 1, 4)],
        ),
        ([[], []], "int64", [(1, 0), (1, 0)]),
        ([[], np.zeros((0, 4), "int8"), []], "int8", [(1, 0, 4)] * 3),
        ([np.float32([]), [[1, 2]]], "int64", [(1, 0, 2), (1, 1, 2)]),
    ],
)
def test_the_dtype_and_rank_are_the_same_in_every_batch(items, dtype, shapes):
    found = [(x.dtype, x.shape) for (x,) in Batches(items, batch_size=1, pad=0)]
    assert found == [(dtype, shape) for shape in shapes]


def test_fills_follow_the_items():
    def item(n):
        return {"ids": ROWS[n], "pair": (ROWS[n], ROWS[n]), "name": "ab"[:n]}, np.uint8([n])

    data = lazily([item(1), item(2)])
    for pad, last in [
        (-1, [-1] * 4),
        (({"ids": 7, "pair": (8, 9)}, None, 6), [7, 8, 9, 6]),
        (({"ids": 7, "pair": 8}, -1, 6), [7, 8, 8, 6]),  # a fill that is not needed need not fit
    ]:
        first, labels, more = batch_of(data, ROWS[1:3], pad=pad)
        assert [x[1].tolist() for x in (first["ids"], *first["pair"], more)] == [
            [4, n, n] for n in last
        ]
        assert (first["name"].tolist(), labels.tolist()) == (["a", "ab"], [[1], [2]])


def test_making_them_reads_little_and_draws_nothing():
    read = set()
    nn.seed(0)
    Batches(DataSet(lambda n: read.add(n) or nn.random.normal(n + 1), 1000), batch_size=2, pad=0)
    assert (read, nn.rng.tolist()[1]) == ({0}, 0)


def test_collate_gets_the_items_as_they_are():
    items = graphs()
    for arrays in [(items,), split(lazily(items), fraction=0.3)[0]]:
        batches = Batches(*arrays, batch_size=4, collate=list)
        for (batch,) in batches:
            assert len(batch) == int(batches.samples)
            assert {*map(id, batch)} <= {*map(id, items)}
    assert batch_of("a b".split(), [(1, 2), (3,)], collate=tuple) == (("a", (1, 2)), ("b", (3,)))


@pytest.mark.parametrize(
    ("items", "options", "message"),
    [
        (ROWS, {"pad": 0.5}, "pad value of part 0 holds 0.5, which does not fit int64"),
        (ROWS, {"pad": np.nan}, "holds nan"),
        ([[True], []], {"pad": -1}, "does not fit bool"),
        ([np.float16([1]), []], {"pad": -1e9}, "does not fit float16"),
        (lazily([[1], [0.5]]), {"pad": 0}, "an item of part 0 holds 0.5"),
        ([[1], [None]], {"pad": 0}, "to hold numbers"),
        ([["a"], []], {"pad": 0}, "or else collate="),
        ([[[1]], [1]], {"pad": 0}, "2 axes, got one with 1"),
        (ROWS, {"pad": [0]}, "a number, or a tuple or dict"),
        (ROWS, {"pad": "0"}, "a number, or a tuple or dict"),
        (ROWS, {"pad": (0, 0)}, "1 parts"),
        (ROWS, {"pad": {"ids": 0}}, "part 0 to be a number, got"),
        ([{"ids": [1]}], {"pad": {"id": 0}}, r"keys among \['ids'\]"),
        ([{"a": (1, 2)}], {"pad": {"a": (0,)}}, r"part 0\['a'\] to be a number or a tuple of 2"),
        ([(x, x) for x in ROWS], {"pad": (0, None)}, r"part 1 to have one shape, got \(0,\) and"),
        ([{"a": x, "b": x} for x in ROWS], {"pad": {"a": 0}}, r"part 0\['b'\] to have one shape"),
        (ROWS, {"collate": 0}, r"a function collate\(items\)"),
        (ROWS, {"collate": lambda items: None}, "got None"),
    ],
)
def test_mistakes(items, options, message):
    with pytest.raises(errors.Error, match=message):
        batch_of(items, **options)


def test_a_ragged_column_of_a_table_names_the_remedy():
    column, metrics = pd.Series(ROWS), {"sum": lambda _, x: x.sum() / x.shape[0]}
    with pytest.raises(errors.ShapeError, match="pad=0"):
        fit(batches=Batches(column, batch_size=4))
    with pytest.raises(errors.ShapeError, match="pad=0"):
        evaluate(tagger(), Batches(column, batch_size=4), metrics)
    assert evaluate(tagger(), Batches(column, batch_size=4, pad=0), metrics) == {"sum": 3.5}


def squares(model, graph):
    return model(graph.nodes).square().mean(), graph.nodes.shape[0]


LOSSES = {
    "over nodes, counted by the loss": node_loss,
    "over nodes, with a count": squares,
    "made of a mean over nodes": lambda model, graph: node_loss(model, graph) / 2,
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize("size", [1, 3])
def test_collated_batches_add_up_as_one(loss, size):
    def trained(size, **options):
        batches = Batches(graphs(), batch_size=size, collate=union)
        return fit(
            tagger("float64"), batches, loss=loss, validation=batches, compile=False, **options
        )

    (model, run), (expected, whole) = trained(size, accumulate=7), trained(7)
    assert_same_weights(model, expected, rtol=0, atol=1e-12)
    assert run.history == [pytest.approx(record) for record in whole.history]


def test_a_collated_batch_weighs_by_its_items_and_not_its_first_axis():
    batches = Batches(ROWS, batch_size=4, collate=lambda rows: (np.concatenate(rows), len(rows)))
    metrics = {"items": lambda _, x, count: x.sum() / count, "values": lambda _, x, count: x}
    assert evaluate(tagger(), batches, metrics) == pytest.approx({"items": 21 / 6, "values": 3.5})


def tagging(model, x, y):
    return F.cross_entropy(model(x).swapaxes(1, 2), y)


def on_sequences(folder, seed=0, pad=(0, -100), **options):
    items = [(x.nodes, x.labels.tolist()) for x in graphs((1, 2, 2, 2), seed)]
    batches = Batches(items, batch_size=2, pad=pad)
    return fit(tagger(), batches, loss=tagging, folder=folder, **options)


def on_graphs(folder, seed=0, collate=union, batch_size=2, **options):
    batches = Batches(graphs((1, 2, 2, 1), seed), batch_size=batch_size, collate=collate)
    return fit(tagger(), batches, folder=folder, **{"loss": node_loss} | options)


@pytest.mark.parametrize("train", [on_sequences, on_graphs])
def test_a_run_resumes_on_its_own_data(train, tmp_path):
    nn.seed(0)
    train(tmp_path / "whole")
    train(tmp_path / "parts", callback=nn.train.Run.stop)
    with pytest.raises(errors.CheckpointError, match="hash of training column 0"):
        train(tmp_path / "parts", seed=1)
    train(tmp_path / "parts")
    assert files(tmp_path / "parts") == files(tmp_path / "whole")


def test_a_run_knows_its_padding(tmp_path):
    on_sequences(tmp_path, callback=nn.train.Run.stop)
    with pytest.raises(errors.CheckpointError, match=r"'padded with \(0, -100\)' there"):
        on_sequences(tmp_path, pad=(0, 0))
    assert on_sequences(tmp_path, pad=(np.int32(0), -100))[1].epoch == 2


def test_collate_is_known_by_what_it_computes(tmp_path):
    on_graphs(tmp_path, epochs=1)
    assert on_graphs(tmp_path, epochs=1, collate=lambda items: union(items))[1].step == 2
    with pytest.raises(errors.CheckpointError, match="it is finished, and differs"):
        on_graphs(tmp_path, epochs=1, collate=lambda items: union(items[:1]))
    assert on_graphs(tmp_path, batch_size=4)[1].step == 3


@pytest.mark.parametrize("kind", [Graph, namedtuple("Pair", "nodes labels")])
def test_the_probe_gives_a_loss_what_the_compiled_step_does(kind, tmp_path):
    def collate(items):
        return [kind(**vars(union(items)))]

    def loss(model, wrapped):
        return F.cross_entropy(model(wrapped[0].nodes.tanh()), wrapped[0].labels)

    assert on_graphs(tmp_path, collate=collate, loss=loss, epochs=1)[1].step == 2


class Molecule:
    def __init__(self, n):
        self.atoms, self.itself, self._cache = np.arange(n), self, np.random.rand(1)

    @cached_property
    def doubled(self):
        return self.atoms * 2


def cyclic(n):
    item = [n]
    item.append(item)
    return item


@pytest.mark.parametrize(
    "make",
    [
        Molecule,
        cyclic,
        lambda n: "a" * n,
        lambda n: Path(str(n)),
        lambda n: {"words": [["a"], ["b"] * n], "other": object()},
        lambda n: nn.SparseBatch([n], 9),
        lambda n: pd.DataFrame({"text": ["a" * n], "number": [1]}),
        lambda n: Graph(nn.ones(2), np.int64(n)),
    ],
)
def test_an_item_of_any_class_is_known_by_its_values(make):
    def known(item):
        return identity.of_data(Batches([item], batch_size=1, collate=list), "training")

    first, second = make(1), make(1)
    getattr(second, "doubled", None)
    assert known(first) == known(second) != known(make(2))
