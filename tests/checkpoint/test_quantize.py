import numpy as np
import pytest

import nnkit as nn
from nnkit import checkpoint, errors
from tests.checkpoint.samples import GRID, SUFFIXES, assert_identical, written
from tests.helpers import assert_close, assert_equal, tied_pair


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source.safetensors"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "target.safetensors"


@pytest.mark.parametrize("shape", [(5, 7, 3), (3, 2, 300_000)])
@pytest.mark.parametrize(
    ("dtype", "options", "axes"),
    [
        ("int8", {}, (1, 2)),
        ("int8", {"axis": -1}, (0, 1)),
        ("int16", {"axis": 1}, (0, 2)),
        ("int8", {"per": "tensor"}, None),
    ],
)
def test_integers_scales_and_errors_are_those_of_the_formula(
    dtype, options, axes, shape, source, target
):
    x = np.random.default_rng(0).standard_normal(shape, "float32")
    report = checkpoint.quantize(written(source, {"x": x}), target, dtype, **options)
    scale = np.abs(x).max(axes, keepdims=axes is not None) / np.iinfo(dtype).max
    integers = np.rint(x.astype("float64") / scale).astype(dtype)
    assert_identical(checkpoint.read(target), {"x": integers, "x_scale": scale})

    field = nn.Parameter(shape, nn.init.zeros)
    assert nn.load({"x": field}, target) == nn.LoadReport(loaded=["x"], cast=["x"])
    assert_equal(field, integers * scale)
    error = field.numpy().astype("float64") - x
    assert report.errors["x"].max_error == np.abs(error).max()
    assert_close(
        report.errors["x"].relative_error, np.linalg.norm(error) / np.linalg.norm(x), 1e-4, 0
    )
    assert checkpoint.diff(source, target).changed["x"].max_difference == np.abs(error).max()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_quantized_model_survives_conversion(suffix, source, target):
    (model := tied_pair().build(0)).save(source)
    report = checkpoint.quantize(source, source)
    assert list(report.errors) == ["encoder.weight"]
    assert report.kept == {"decoder.bias": "not a matrix", "encoder.bias": "not a matrix"}
    target = target.with_suffix(suffix)
    checkpoint.convert(source, target, "float16", rename={"^": "m."}, expand_ties=True)
    nn.load({"m": (twin := tied_pair())}, target)
    assert_close(
        twin.decoder.weight, model.decoder.weight, 0, report.errors["encoder.weight"].max_error
    )

    with pytest.raises(errors.CheckpointError, match="is the scale of a tensor that stays"):
        checkpoint.convert(source, target, drop="*_scale")
    target.unlink()
    checkpoint.convert(source, target, drop="*.weight")
    assert sorted(checkpoint.read(target)) == ["decoder.bias", "encoder.bias"]
    checkpoint.convert(source, target, dequantize=True)
    assert_equal(checkpoint.read(target)["encoder.weight"], twin.encoder.weight)


def test_fixed_multipliers(source, target):
    arrays = {"a.weight": GRID / 10, "a.bias": np.array(-0.5), "b": GRID, "n": np.array(3)}
    written(source, arrays)
    report = checkpoint.quantize(
        source, target, "int16", multiplier={"a.weight": 255, "*.bias": 64}
    )
    found = checkpoint.read(target)
    assert_equal(found["a.weight"][0], [0, 26, 51, 77])
    assert (found["a.bias"], found["a.bias_scale"], found["n"]) == (-32, 1 / 64, 3)
    assert report.kept == {"b": "no multiplier"}
    engine = nn.Buffer((3, 4), nn.init.zeros, "int16")
    nn.load({"a.weight": engine}, target, only="a.weight")
    assert_equal(engine, found["a.weight"])


def test_extreme_values_stay_finite(source, target):
    top = np.finfo("float32").max
    x = np.array([[0, 0], [top, -top], [1e-45, 0]], "float32")
    checkpoint.quantize(written(source, {"x": x, "empty": GRID[:0], "b": x[1]}), target, only="*")
    checkpoint.convert(target, target, dequantize=True)
    found = checkpoint.read(target)
    assert_close(found["x"], x, 1e-6, 1e-40)
    assert_close(found["b"], x[1], 1e-6)
    assert found["empty"].shape == (0, 4)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"x": GRID}, {"multiplier": 12}, "'x' holds 11, which does not fit int8"),
        ({"x": GRID + np.nan}, {}, "'x' holds nan"),
        ({"x": GRID - np.inf}, {"multiplier": 1}, "'x' holds -inf"),
        ({"x": GRID, "x_scale": GRID[0]}, {}, "needs the name 'x_scale'"),
        ({"x": GRID[0]}, {}, "no tensor is left"),
        ({"x": GRID}, {"axis": 2}, "no axis 2"),
        ({"x": GRID}, {"multiplier": 0}, "expected a multiplier"),
        ({"x": GRID}, {"multiplier": {"x": 1, "*": 2}}, "two multipliers"),
        ({"x": GRID}, {"dtype": "uint8"}, "int8 or int16"),
        ({"x": GRID}, {"per": "row"}, "channel"),
    ],
)
def test_what_cannot_be_quantized_is_refused(arrays, options, message, source, target):
    with pytest.raises(nn.Error, match=message):
        checkpoint.quantize(written(source, arrays), target, **options)
    assert not target.exists()


def test_a_part_takes_its_scales_along(tmp_path):
    model = nn.Linear(8, 8).build(0)
    nn.save({"first": model, "model": model, "ema": nn.Linear(8, 8).build(1)}, tmp_path / "run")
    checkpoint.quantize(tmp_path / "run", tmp_path / "run")
    checkpoint.convert(tmp_path / "run", tmp_path / "model", key="model")
    assert abs(nn.Linear(8, 8).load(tmp_path / "model").weight - model.weight).max() < 2e-3
