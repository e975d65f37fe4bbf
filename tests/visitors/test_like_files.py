"""`average` and `diff` give for trees what the tools of those names give for their files."""

import numpy as np
import pytest

import nnkit as nn
from nnkit import checkpoint, errors
from nnkit.graph.dtypes import as_dtype
from nnkit.visitors import average, diff, state_dict
from tests.checkpoint.samples import assert_identical
from tests.helpers import assert_equal, tied_pair

INF, NAN, HUGE = np.inf, np.nan, np.finfo("float64").max


def holding(values, dtype):
    return {"x": nn.Buffer.of(np.array(values, as_dtype(dtype)), dtype)}


def saved(folder, trees):
    for number, tree in enumerate(trees):
        nn.save(tree, folder / str(number))
    return [folder / str(number) for number in range(len(trees))]


def both_averages(folder, trees):
    checkpoint.average(folder / "of files", saved(folder, trees))
    nn.save(soup := average(*trees), folder / "of trees")
    files = [folder / "of files", folder / "of trees"]
    assert checkpoint.diff(*files).equal
    assert_identical(*map(checkpoint.read, files))
    assert checkpoint.inspect(files[0]).ties == checkpoint.inspect(files[1]).ties
    return soup


@pytest.mark.parametrize(
    ("sides", "dtypes", "expected", "dtype"),
    [
        ([[INF, INF, NAN, -0.0], [1, -INF, 1, -0.0]], ["float32"] * 2, [INF, NAN, NAN, -0.0], None),
        ([[HUGE, -HUGE]] * 3, ["float64"] * 3, [HUGE, -HUGE], None),
        ([1, 2, 4], ["float64"] * 3, 7 / 3, None),
        ([[65504], [65440]], ["float16"] * 2, [65472], None),
        ([[1], [1 + 2**-7]], ["bfloat16", "float32"], [1 + 2**-8], "float32"),
        ([[1], [2**20]], ["float16", "bfloat16"], [2**19 + 0.5], "float32"),
        ([7, 9], ["int64"] * 2, 7, None),
        ([[True], [False]], ["bool"] * 2, [True], None),
        ([[3, 4]] * 2, ["int8", "int64"], [3, 4], None),
    ],
)
def test_means(sides, dtypes, expected, dtype, tmp_path):
    soup = both_averages(tmp_path, list(map(holding, sides, dtypes)))
    assert soup["x"].dtype == as_dtype(dtype or dtypes[0])
    assert repr(soup["x"].tolist()) == repr(holding(expected, dtype or dtypes[0])["x"].tolist())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("count", [2, 3, 7])
def test_random_means_with_ties_scalars_and_streams(dtype, count, tmp_path):
    trees = [
        nn.visitors.build([tied_pair().to(dtype), nn.Dropout(), nn.State(n=n)], n)
        for n in range(count)
    ]
    model, dropout, state = both_averages(tmp_path, trees)
    total = sum(tree[0].encoder.weight.numpy().astype("float64") for tree in trees)
    assert_identical({"w": model.encoder.weight.numpy()}, {"w": (total / count).astype(dtype)})
    assert (dropout.stream.tolist(), state.n) == (trees[0][1].stream.tolist(), 0)


@pytest.mark.parametrize("dtype", ["int64", "bool"])
def test_what_has_no_mean_must_be_equal(dtype, tmp_path):
    trees = [holding([0, 1], dtype), holding([1, 0], dtype)]
    with pytest.raises(errors.StructureError, match=r"no mean.* the same values in all"):
        average(*trees)
    with pytest.raises(errors.CheckpointError, match=r"no mean.* the same values in all"):
        checkpoint.average(tmp_path / "mean", saved(tmp_path, trees))
    trees[1]["x"].assign(trees[0]["x"])
    assert_equal(state_dict(both_averages(tmp_path, trees))["x"], [0, 1])


@pytest.mark.parametrize(
    ("sides", "dtypes", "tolerance", "largest"),
    [
        ([[NAN, INF, 0.0], [NAN, INF, -0.0]], ["float32"] * 2, 0, None),
        ([[1, 2], [1.5, 4]], ["bfloat16", "float16"], 0.5, 2),
        ([[1, 2], [1.5, 2]], ["float16"] * 2, 0.5, None),
        ([[INF], [1]], ["float32"] * 2, INF, INF),
        ([[9, NAN], [1, 1]], ["float64"] * 2, 1, NAN),
        ([2**60, 2**60 + 1], ["int64"] * 2, 9, 1),
        ([[-(2**63)], [2**63 - 1]], ["int64"] * 2, 0, 2.0**64),
        ([[-(2**63)], [2**64 - 1]], ["int64", "uint64"], 0, 1.5 * 2.0**64),
        ([[True, True], [True, False]], ["bool"] * 2, 1, 1),
    ],
)
def test_differences_of_values(sides, dtypes, tolerance, largest, tmp_path):
    trees = list(map(holding, sides, dtypes))
    of_trees = [x.largest for x in diff(*trees, tolerance).values()]
    of_files = checkpoint.diff(*saved(tmp_path, trees), atol=tolerance).changed.values()
    expected = [] if largest is None else [float(largest)]
    assert repr(of_trees) == repr([x.max_difference for x in of_files]) == repr(expected)


def test_the_largest_difference_is_found_in_any_block():
    first, second = np.zeros((2, 600_000), "float32")
    second[[0, 300_000, -1]] = 1, 3, 2
    assert diff(holding(first, "float32"), holding(second, "float32"))["x"] == ("values", 0, 3, 3)


def test_differences_of_scalars_and_streams(tmp_path):
    first = {"drop": nn.Dropout().build(0), "run": nn.State(best=NAN, zero=0.0, name="a")}
    second = nn.visitors.copy(first)
    second["drop"](np.ones(3))
    second["run"].zero = -0.0
    of_files = checkpoint.diff(*saved(tmp_path, [first, second])).scalars
    assert list(diff(first, second, streams=True)) == list(of_files) == ["drop.stream", "run.zero"]
    assert list(diff(first, second)) == ["run.zero"]
    with pytest.raises(errors.ArgumentError, match="0 or more"):
        diff(first, second, -1)
