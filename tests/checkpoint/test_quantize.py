from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import nnkit as nn
from nnkit import checkpoint, errors
from nnkit.checkpoint.manifest import Layout, Manifest
from tests.checkpoint.samples import GRID, SUFFIXES, assert_identical, flip, written
from tests.helpers import assert_close, assert_equal, tied_pair
from tests.quantized import SCHEMES, Net, assert_near, parts, without_kernels  # noqa: F401 (a fixture)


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
        ({"x": GRID - np.inf}, {"dtype": "int4"}, "'x' holds -inf, which does not fit int4"),
        ({"x": GRID[None], "y": GRID[:0]}, {"dtype": "int4"}, "no tensor is left"),
        ({"x": GRID}, {"group": 48}, "a multiple of 32"),
        ({"x": GRID}, {"dtype": "int4", "per": "tensor"}, "go with none of"),
        ({"x": GRID}, {"dtype": "int16", "group": 32}, "go with none of"),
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


def version(path):
    with safetensors.safe_open(path, "np") as file:
        return file.metadata()["nnkit.version"]


@pytest.mark.parametrize(("dtype", "group"), SCHEMES)
def test_the_tool_writes_what_a_quantized_model_saves(dtype, group, source, target):
    (floats := Net().build(0)).save(source)
    report = checkpoint.quantize(source, source, dtype, group=group)
    group = "row" if (dtype, group) == ("int8", None) else group  # the tool's own default
    (model := floats.quantize(dtype, group=group, copy=True)).save(target)
    assert source.read_bytes() == target.read_bytes()
    assert version(target) == ("1" if (dtype, group) == ("int8", "row") else "2")
    error = abs(model.up.weight.to("float64") - floats.up.weight).max()
    assert report.errors["up.weight"].max_error == error.item()

    for mmap in (False, True):
        twin = Net().quantize(dtype, group=group)
        assert nn.load(twin, target, mmap=mmap).cast == []
        assert parts(twin) == parts(model)
    assert len(twin.up.weight._data.integers.base) == target.stat().st_size  # which is mapped
    floats = model.copy().dequantize()
    assert parts(Net().load(target)) == parts(floats)
    assert parts(Net().load_state_dict(model.state_dict())) == parts(floats)
    assert "up.weight" in nn.load(other := Net().quantize("int8", group=64), target).cast
    assert parts(other) == parts(floats.quantize("int8", group=64))


@pytest.mark.parametrize("shape", [(700, 1000), (2, 300_001)])
def test_matrices_of_many_blocks(shape, source, target):
    layer = nn.Linear(*shape[::-1]).build(0)
    layer.save(source)
    checkpoint.quantize(source, target, "int4")
    assert parts(nn.Linear(*shape[::-1]).quantize("int4").load(target)) == parts(
        layer.quantize("int4")
    )
    checkpoint.convert(target, target, dequantize=True)
    assert_equal(checkpoint.read(target)["weight"], layer.weight)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("out.npz", {"dtype": "float32"}),
        ("out.pt", {"expand_ties": True}),
        ("out.safetensors", {"max_shard_size": 2000, "drop": "embed.weight"}),
    ],
)
def test_layouts_survive_conversion(name, options, source, tmp_path):
    model = Net().build(0).quantize("int8", group=32).quantize("int4", keep="embed")
    model.save(source)
    checkpoint.convert(source, tmp_path / name, rename={"^": "m."}, **options)
    checkpoint.convert(tmp_path / name, tmp_path / "part", key="m")
    assert parts(model.copy().reset(1).load(tmp_path / "part")) == parts(model)


def test_the_other_tools_see_the_values(source, target, tmp_path):
    first, second = (Net().build(seed).quantize("int4") for seed in (0, 1))
    first.save(source)
    second.save(target)
    found = checkpoint.inspect(source, stats=True)
    assert found.layouts == {
        "embed.weight": (8, 32, 70, False),
        "up.weight": (4, 32, 70, False),
        "down.weight": (4, 32, 45, False),
    }
    gap = abs(first.up.weight.to("float64") - second.up.weight).max()
    assert checkpoint.diff(source, target).changed["up.weight"].max_difference == gap.item()
    checkpoint.average(tmp_path / "mean", source, target)
    assert_close(Net().load(tmp_path / "mean").up.weight, (first.up.weight + second.up.weight) / 2)
    with pytest.raises(errors.CheckpointError, match="writing a part would lose"):
        first.up.save(source)
    assert not checkpoint.verify(source).unchecked
    flip(source, first.state_dict()["up.weight_scale"])
    with pytest.raises(errors.CheckpointError, match=r"'up\.weight_scale' fails its checksum"):
        second.load(source)


def test_format_version_2_still_opens_and_is_still_what_is_written(target):
    kept = Path(__file__).with_name("version-2.safetensors")
    layer = nn.Linear(40, 2, bias=False).quantize("int4").load(kept)
    steps = np.arange(40) % 16 - 8
    assert_equal(layer.weight, [steps * 0.5, steps * -4.0])
    layer.save(target)
    assert target.read_bytes() == kept.read_bytes()


def with_layout(path, layout, scales, names=None):
    arrays = {"weight": np.full((2, 32), 0x9A, "uint8"), "weight_scale": scales}
    names = {"weight": "weight_scale"} if names is None else names
    metadata = Manifest(scales=names, layouts={"weight": Layout(*layout)}).encode()
    safetensors.numpy.save_file(arrays, path, metadata)
    return path


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_scales_of_any_floating_dtype_and_sign_are_kept(dtype, source):
    scales = np.array([[-0.1, 3], [1e-7, 0]], dtype)
    layer = nn.Linear(64, 2, bias=False).quantize("int4")
    layer.load(with_layout(source, (4, 32, 64), scales))
    assert_identical({"x": layer.state_dict()["weight_scale"]}, {"x": scales})
    expected = (scales.astype("float64")[..., None] * np.repeat([2, 1], 16)).reshape(2, 64)
    assert_equal(layer.weight, expected.astype("float32"))
    assert_near(layer(nn.ones(64)), layer.weight.sum(1))


def test_scales_beyond_the_fields_dtype_are_refused(source):
    with_layout(source, (4, 32, 64), np.full((2, 2), 1e300))
    with pytest.raises(errors.CheckpointError, match=r"'weight' holds .* does not fit float32"):
        nn.Linear(64, 2, bias=False).quantize("int4").load(source)


@pytest.mark.parametrize(
    "layout",
    [(8, 32, 64), (3, 32, 64), (4, 48, 64), (4, 64, 64), (4, 0, 64), (4, 32, 65), (4, 32, "64")],
)
def test_a_layout_that_does_not_fit_is_refused(layout, source):
    with pytest.raises(errors.CheckpointError, match="is not a scale for 'weight'"):
        checkpoint.open(with_layout(source, layout, np.ones((2, 2), "float32")))
    with pytest.raises(errors.CheckpointError, match="has a layout and no scale"):
        checkpoint.open(with_layout(source, layout, np.ones(1), {}))


def test_state_dicts_that_do_not_fit_are_refused():
    layer = nn.Linear(40, 2).build(0).quantize("int4")
    with pytest.raises(errors.CheckpointError, match=r"shape \(2, 41\) here, but \(2, 40\)"):
        nn.Linear(41, 2).quantize("int4").load_state_dict(layer.state_dict())
    with pytest.raises(errors.CheckpointError, match="take all three"):
        layer.load_state_dict(layer.state_dict() | {"weight_scale": np.ones((2, 1))})
    layer.weight_scale = nn.Buffer.of(1.0)
    with pytest.raises(errors.CheckpointError, match="needs the name 'weight_scale'"):
        layer.state_dict()
