"""`diff`, `average`, `verify` and `inspect`."""

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import nnkit as nn
from nnkit import checkpoint, errors
from nnkit.checkpoint.tools.diff import Change, Difference
from tests.checkpoint.samples import GRID, assert_identical, flip, torch_zip, view, written
from tests.helpers import assert_close, assert_equal, tied_pair


@pytest.fixture
def files(tmp_path):
    return lambda *sides: [written(tmp_path / str(n), side) for n, side in enumerate(sides)]


@pytest.mark.parametrize(
    ("first", "second", "options", "expected"),
    [
        ([1.0, np.nan, np.inf, 0.0], [1.0, np.nan, np.inf, -0.0], {}, None),
        ([1.0, 2.0, 3.0], [1.0, 2.5, 1.0], {}, (2, 2.0)),
        ([1.0, 2.0, 3.0], [1.0, 2.5, 1.0], {"atol": 0.5}, (1, 2.0)),
        ([100.0, 1.0], [101.0, 1.5], {"rtol": 0.02}, (1, 0.5)),
        ([np.inf], [1.0], {"rtol": 1}, (1, np.inf)),
        ([np.nan], [1.0], {"atol": 9}, (1, np.nan)),
        ([2**60, 5], [2**60 + 1, 5], {"atol": 9}, (1, 1)),
        ([True, False], [True, True], {}, (1, 1)),
        (np.array([1j], "complex64"), np.array([-1j], "complex64"), {}, (1, 2)),
    ],
)
def test_diff_of_values(first, second, options, expected, files):
    found = checkpoint.diff(*files({"x": np.array(first)}, {"x": np.array(second)}), **options)
    assert found.equal == (expected is None)
    if expected:
        assert_equal([found.changed["x"].count, found.changed["x"].max_difference], expected)


def test_diff_of_names_shapes_and_dtypes(files):
    long = np.zeros(600_000, "float32")
    first = {"a": GRID, "shape": GRID, "half": GRID.astype("float16"), "long": long}
    second = {"b": GRID, "shape": GRID.T, "half": GRID.astype(ml_dtypes.bfloat16)}
    second["long"] = np.where(np.arange(len(long)) % 299_999, long, 3)
    assert checkpoint.diff(*files(first, second)) == Difference(
        ["a"],
        ["b"],
        {"shape": ("float32[3, 4]", "float32[4, 3]")},
        {"half": ("float16", "bfloat16")},
        {"long": Change(3, 600_000, 3.0)},
    )


def test_diff_sees_scalars_and_looks_through_ties(tmp_path):
    tree = {"model": tied_pair().build(0), "run": nn.State(epoch=1, best=np.nan)}
    nn.save(tree, tmp_path / "a")
    tree["run"].epoch = 2
    nn.save(tree, tmp_path / "b.npz", expand_ties=True)
    found = checkpoint.diff(tmp_path / "a", tmp_path / "b.npz")
    assert found == Difference([], [], scalars={"run.epoch": (1, 2)})
    assert not found.equal


def test_average_is_computed_wide(files, tmp_path):
    def side(value, step):
        return {
            "half": np.full(300_000, 60000 + 32 * value, "float16"),
            "mixed": np.array(value, "float16" if value else ml_dtypes.bfloat16),
            "ids": np.arange(3),
            "step": np.array(step),
        }

    sources = files(side(0, 7), side(1, 8), side(5, 9))
    report = checkpoint.average(tmp_path / "mean", *sources)
    assert (sorted(report.averaged), report.from_first) == (["half", "mixed"], ["step"])
    assert_identical(checkpoint.read(tmp_path / "mean"), side(2, 7) | {"mixed": np.float32(2)})
    checkpoint.average(sources[0], sources, weights=[3, 0, 1], dtype="float32")
    assert checkpoint.read(sources[0])["mixed"] == 1.25


def test_average_keeps_only_the_ties_that_all_have(tmp_path):
    models = [tied_pair().build(seed) for seed in range(2)]
    for expand_ties in (False, True):
        models[0].save(tmp_path / "a")
        models[1].save(tmp_path / "b", expand_ties=expand_ties)
        checkpoint.average(tmp_path / "mean", tmp_path / "a", tmp_path / "b")
        assert bool(checkpoint.inspect(tmp_path / "mean").ties) != expand_ties
        expected = (models[0].decoder.weight + models[1].decoder.weight) / 2
        assert_close(tied_pair().load(tmp_path / "mean").decoder.weight, expected)


@pytest.mark.parametrize(
    ("sides", "options", "message"),
    [
        ([{"x": GRID}], {}, "two or more"),
        ([{"x": GRID}, {"y": GRID}], {}, "only one of .* has 'x', 'y'"),
        ([{"x": GRID}, {"x": GRID.T}], {}, r"float32\[3, 4\] and float32\[4, 3\]"),
        ([{"x": np.arange(2)}, {"x": np.ones(2, int)}], {}, "has no mean"),
        ([{"x": GRID}] * 2, {"weights": [1]}, "2 weights"),
        ([{"x": GRID}] * 2, {"weights": [2, -1]}, "none negative"),
    ],
)
def test_what_has_no_average_is_refused(sides, options, message, files, tmp_path):
    with pytest.raises(nn.Error, match=message):
        checkpoint.average(tmp_path / "mean", *files(*sides), **options)
    assert not (tmp_path / "mean").exists()


def test_verify_names_every_damaged_tensor_and_what_it_cannot_check(tmp_path):
    arrays = {"a": GRID, "b": GRID + 0.5, "c": -GRID}
    found = checkpoint.verify(path := written(tmp_path / "x", arrays))
    assert (found.tensors, found.bytes, found.unchecked) == (3, 144, [])
    flip(path, arrays["a"])
    flip(path, arrays["c"])
    with pytest.raises(errors.CheckpointError, match="'a', 'c' fail"):
        checkpoint.verify(path)
    assert list(checkpoint.inspect(path).tensors) == list(arrays)  # it reads no values
    safetensors.numpy.save_file(arrays, path)
    assert checkpoint.verify(path).unchecked == list(arrays)


@pytest.mark.parametrize("scale", [1, 1e-300, 1e300])
def test_statistics(scale, files):
    values = np.random.default_rng(0).normal(1000, 1, 300_000)
    arrays = {"x": np.append(values * scale, [np.nan, np.nan, -np.inf]), "none": GRID[:0]}
    found = checkpoint.inspect(*files(arrays | {"same": np.ones(3, bool)}), stats=True).tensors
    expected = values.min(), values.max(), values.mean(), values.std()
    assert_close(np.array(found["x"].statistics[:4]) / scale, expected, 1e-9, 0)
    assert found["x"].statistics[4:] == (2, 1, np.histogram(values, 12)[0].tolist())
    assert found["same"].statistics == (1, 1, 1, 0, 0, 0, [3] + [0] * 11)
    assert np.isnan(found["none"].statistics.mean)


@pytest.mark.parametrize("indices", [([[1]], [[2]]), ([[0, 1]], [[0, 2]]), ([[0, 1]], [[0, 1]])])
def test_an_average_takes_a_sparse_buffer_whole_from_the_first(indices, tmp_path):
    trees = [
        {"s": nn.Buffer.of(nn.SparseBatch(x, 3, np.full(np.shape(x), n))), "w": nn.Buffer.of([n])}
        for n, x in zip((1.0, 3.0), indices, strict=True)
    ]
    for name, tree in zip("ab", trees, strict=True):
        nn.save(tree, tmp_path / name)
    report = checkpoint.average(tmp_path / "c", tmp_path / "a", tmp_path / "b")
    assert report.averaged == ["w"]
    assert "s.values" in report.from_first
    expected = nn.visitors.state_dict(nn.visitors.average(*trees))
    assert_identical(checkpoint.read(tmp_path / "c"), expected)


def test_a_diff_says_which_parts_of_a_nested_file_it_left_out(tmp_path):
    paths = [
        torch_zip(tmp_path / str(n), {"model": {"w": view()}, "ema": {"w": view((2,), (1,), n)}})
        for n in range(2)
    ]
    assert checkpoint.diff(*paths) == Difference([], [], left_out=["ema"])
    assert list(checkpoint.diff(*paths, key="").changed) == ["ema.w"]


def test_diff_takes_a_rename_and_a_key(files):
    run, model, other = files({"net.module.w": GRID, "ema.w": GRID + 1}, {"w": GRID}, {"w": -GRID})
    assert checkpoint.diff(run, model, key="net", rename={r"^module\.": ""}).equal
    assert list(checkpoint.diff(model, run, key="ema").changed) == ["w"]
    with pytest.raises(errors.ArgumentError, match="no tensors lie under the key 'ema'"):
        checkpoint.diff(model, other, key="ema")


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_mean_is_not_rounded_to_the_dtype_of_its_sources(dtype, files, tmp_path):
    sources = files(*({"x": np.array([x], ml_dtypes.bfloat16)} for x in (1, 1 + 2**-7)))
    checkpoint.average(tmp_path / "mean", sources, dtype=dtype)
    assert_identical(checkpoint.read(tmp_path / "mean"), {"x": np.array([1 + 2**-8], dtype)})


def test_a_forgotten_target_costs_no_checkpoint(files, tmp_path):
    sources = files(*({"x": GRID + n} for n in range(3)))
    with pytest.raises(errors.ArgumentError, match="name the target first"):
        checkpoint.average(*sources)
    assert_identical(checkpoint.read(sources[0]), {"x": GRID})
    for count, mean in [(2, 0.5), (3, 1)]:  # an earlier average may be replaced
        checkpoint.average(tmp_path / "mean", sources[:count])
        assert_identical(checkpoint.read(tmp_path / "mean"), {"x": GRID + mean})
