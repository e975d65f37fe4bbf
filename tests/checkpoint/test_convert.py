import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import nnkit as nn
from nnkit import checkpoint, errors
from nnkit.checkpoint import casting
from tests.checkpoint.samples import GRID, SUFFIXES, assert_identical, flip, names_in, written
from tests.helpers import Classifier, Holder, assert_equal, fingerprint, tied_pair


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source.safetensors"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "target.safetensors"


def dtypes_in(path):
    return {name: info.dtype for name, info in checkpoint.inspect(path).tensors.items()}


def whole_run(**values):
    counts = nn.Buffer((2,), nn.init.zeros, "int64")
    variance = nn.Buffer((1,), nn.init.ones, full_precision=True)
    parts = Holder(net=Classifier(), pair=tied_pair(), counts=counts, variance=variance)
    return {"model": parts, "run": nn.State(**values)}


@pytest.mark.parametrize("first", SUFFIXES)
@pytest.mark.parametrize("second", SUFFIXES)
def test_converting_a_file_equals_converting_the_model(first, second, tmp_path, source):
    run = nn.visitors.build(whole_run(a=0.1, b=True, c=2**53 + 1), 0)
    run["model"].counts.assign([257, 2049])
    run["model"].variance.assign(1e5 + 1)
    nn.save(run, tmp_path / f"a{first}")
    report = checkpoint.convert(tmp_path / f"a{first}", tmp_path / f"b{second}", "bfloat16")
    assert report.kept == {"model.variance": "full precision"}
    assert report.ties == {"model.pair.decoder.weight": "model.pair.encoder.weight"}
    twin = nn.visitors.convert(whole_run(a=0.0, b=False, c=0), "bfloat16")
    assert not nn.load(twin, tmp_path / f"b{second}").cast
    assert fingerprint(twin) == fingerprint(nn.visitors.convert(run, "bfloat16"))

    nn.save(run, source)
    checkpoint.convert(tmp_path / f"b{second}", tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == source.read_bytes()


DELICATE = {
    "bn.running_mean": "running statistics",
    "bn.moving_variance": "running statistics",
    "rotary_emb.inv_freq": "rotary frequencies",
    "freqs_cis": "rotary frequencies",
    "proj.weight_scale_inv": "quantization scale",
    "proj.scales": "quantization scale",
    "int.scale": "quantization scale",
    "head.bias": "asked for",
}


def test_a_foreign_file_keeps_delicate_tensors_by_their_names(source, target):
    ordinary = ["norm.scale", "logit_scale", "running_mean.weight", "freqs.weight"]
    written(source, dict.fromkeys([*DELICATE, *ordinary], GRID) | {"int.weight": GRID.astype("i1")})
    report = checkpoint.convert(source, target, "float16", keep="head")
    assert (report.kept, sorted(report.cast)) == (DELICATE, sorted(ordinary))
    expected = dict.fromkeys(DELICATE, "float32") | dict.fromkeys(ordinary, "float16")
    assert dtypes_in(target) == expected | {"int.weight": "int8"}
    checkpoint.convert(target, target, "bfloat16")
    assert dtypes_in(target)["bn.running_mean"] == "float32"


@pytest.mark.parametrize(
    ("dtype", "fits", "rounded", "overflows"),
    [
        ("float16", 65519, 65504, 65520),
        ("float8_e4m3fn", -460, -448, -480),
        ("float32", 1, 1, 1e39),
    ],
)
def test_overflow_is_refused_by_name(dtype, fits, rounded, overflows, source):
    written(source, {"x": np.array([fits, np.nan], "float64")})
    checkpoint.convert(source, source, dtype)
    assert_equal(checkpoint.read(source)["x"].astype("float64"), [rounded, np.nan])
    before = written(source, {"a": GRID, "big": np.array([np.nan, overflows])}).read_bytes()
    with pytest.raises(errors.PrecisionError, match=f"'big' holds .* does not fit {dtype}"):
        checkpoint.convert(source, source, dtype)
    assert (source.read_bytes(), names_in(source.parent)) == (before, [source.name])


def test_kernels_give_the_same_file_as_numpy(source, target, monkeypatch):
    halves = np.arange(1 << 18).astype("uint16").view("float16")
    finite = np.random.default_rng(0).normal(0, 100, 1 << 18).astype("float32")
    odd = np.arange(1 << 18, dtype="uint32") * 31 | 0x7F800000  # infinity, and NaNs of all kinds
    arrays = {"a": halves, "b": finite, "c": odd.view("float32"), "d": finite.astype("float16")}
    written(source, arrays)
    for dtype in ("float16", "float32"):
        files = set()
        for threshold in (0, 1 << 60):
            monkeypatch.setattr(casting, "KERNELS_WIN_FROM", threshold)
            checkpoint.convert(source, target, dtype)
            files.add(target.read_bytes())
        assert len(files) == 1


def test_renaming_and_dropping_follow_ties_scalars_and_marks(source, target):
    nn.save(nn.visitors.build(whole_run(a=1), 0), source)
    drop = ["model.net", "model.pair.encoder"]
    report = checkpoint.convert(source, target, rename={r"^model\.": "", "^run": "r"}, drop=drop)
    found = checkpoint.inspect(target)
    assert sorted(found.tensors) == [
        "counts",
        "pair.decoder.bias",
        "pair.decoder.weight",
        "variance",
    ]
    assert (found.scalars, found.streams, found.ties) == ({"r.a": 1}, {}, {})
    assert (found.full_precision, report.renamed["run.a"]) == (["variance"], "r.a")
    assert "model.net.temperature" in report.dropped
    checkpoint.convert(source, target, expand_ties=True)
    assert {"model.pair.encoder.weight", "model.pair.decoder.weight"} < dtypes_in(target).keys()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rename": {".": "x"}}, "turns both"),
        ({"rename": {"(": ""}}, "cannot rename"),
        ({"rename": {"a": "__metadata__"}}, "cannot name a tensor"),
        ({"keep": "c"}, "matches nothing"),
        ({"drop": "*"}, "leaves no tensor"),
        ({"dtype": "int8"}, "quantize"),
    ],
)
def test_mistakes_write_nothing(options, message, source, target):
    with pytest.raises(nn.Error, match=message):
        checkpoint.convert(written(source, {"a": GRID, "b": GRID}), target, **options)
    assert not target.exists()


def test_damage_is_not_given_a_fresh_checksum(source, target):
    flip(written(source, {"x": GRID}), GRID)
    for tool in (checkpoint.convert, checkpoint.quantize, checkpoint.diff):
        with pytest.raises(errors.CheckpointError, match="'x' fails its checksum"):
            tool(source, source)
    with pytest.raises(errors.CheckpointError, match="'x' fails its checksum"):
        checkpoint.average(target, written(target, {"x": GRID}), source)


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model" / "1_Pooling").mkdir(parents=True)
    (folder / "config.json").write_text("{}")
    (folder.parent / "config.json").write_text('{"layers": 2, "torch_dtype": "float32"}')
    for name in ("tokenizer.model", "vocab.txt", "tf_model.h5", ".gitattributes"):
        (folder.parent / name).write_text(name)
    return written(folder.parent, {"a": GRID, "b": -GRID}, max_shard_size=48)


def test_a_model_folder_brings_its_other_files(folder, tmp_path):
    report = checkpoint.convert(folder, out := tmp_path / "out", "bfloat16")
    assert report.copied == ["1_Pooling/config.json", "config.json", "tokenizer.model", "vocab.txt"]
    assert report.left_out == ["tf_model.h5"]
    assert names_in(out) == sorted([*report.copied, "1_Pooling", "model.safetensors"])
    assert (out / "vocab.txt").read_text() == "vocab.txt"
    assert json.loads((out / "config.json").read_text()) == {"layers": 2, "torch_dtype": "bfloat16"}


@pytest.mark.parametrize("size", [None, 24])
def test_a_folder_converts_in_place(size, folder):
    others = [name for name in names_in(folder) if "safetensors" not in name]
    checkpoint.convert(folder, folder, "bfloat16", max_shard_size=size)
    half = GRID.astype(ml_dtypes.bfloat16)
    assert_identical(checkpoint.read(folder), {"a": half, "b": -half})
    assert len(set(names_in(folder)) - set(others)) == (3 if size else 1)


def test_a_failed_conversion_leaves_no_folder(folder, tmp_path):
    written(folder, {"a": GRID * 1e9})
    with pytest.raises(errors.PrecisionError):
        checkpoint.convert(folder, tmp_path / "out", "float16")
    assert not (tmp_path / "out").exists()


TOOLS = {
    "convert": lambda a, b, **x: checkpoint.convert(a, b.with_suffix(".npz"), "bfloat16", **x),
    "quantize": checkpoint.quantize,
    "diff": checkpoint.diff,
    "average": lambda a, b, **x: checkpoint.average(b, a, b, **x),
    "verify": lambda a, b, **x: checkpoint.verify(a, **x),
    "inspect": lambda a, b, **x: checkpoint.inspect(a, stats=True, **x),
}


@pytest.mark.parametrize("tool", TOOLS)
def test_tools_hold_only_blocks_and_report_progress(tool, source, target):
    for path, value in ((source, 1), (target, 2)):
        written(path, {"x": np.broadcast_to(np.float32(value), (3000, 4000))})
    calls = []
    tracemalloc.start()
    TOOLS[tool](source, target, progress=lambda *counts: calls.append(counts))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16e6  # a third of the tensor
    assert len(calls) > 40
    assert calls == sorted(calls)
    assert calls[-1][0] == calls[-1][1]


@pytest.mark.parametrize("key", ["model", "again"])
def test_a_part_of_a_run_keeps_its_scalars_marks_and_scales(key, target, tmp_path):
    def make():
        return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, eps=0.5), nn.Dropout(0.5))

    model, path = make().build(0), tmp_path / "run.pt"
    nn.save({"model": model, "again": model, "run": nn.State(epoch=1)}, path)
    assert fingerprint(make().load(path, key=key)) == fingerprint(model)
    report = checkpoint.convert(path, target, "float16", key=key)
    assert sorted(report.kept) == ["1.running_mean", "1.running_var"]
    assert checkpoint.open(target).manifest.scalars == {"1.eps": 0.5}
    checkpoint.quantize(path, path, only="model.0.weight")
    if key == "model":
        assert nn.visitors.diff(make().load(path, key=key), model).keys() == {"0.weight"}


@pytest.mark.parametrize("ending", ["", ".index.json"])
def test_a_part_of_a_flat_file_never_replaces_the_whole(ending, tmp_path):
    path = written(tmp_path / "a.pt", {"model.w": GRID, "ema.w": GRID + 1})
    before = (path := path.rename(tmp_path / "a.ckpt")).read_bytes()
    with pytest.raises(errors.CheckpointError, match="would lose 'ema"):
        checkpoint.convert(path, f"{path}{ending}", key="model")
    assert path.read_bytes() == before


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_older_weights_in_the_target_folder_do_not_hide_the_result(name, tmp_path):
    for folder, file, value in (("a", "weights.safetensors", GRID), ("b", name, GRID + 1)):
        (tmp_path / folder).mkdir()
        written(tmp_path / folder / file, {"w": value})
    checkpoint.convert(tmp_path / "a", tmp_path / "b")
    assert_identical(checkpoint.read(tmp_path / "b"), {"w": GRID})


def test_an_infinity_is_kept_or_refused(source, target):
    written(source, {"mask": np.array([-np.inf, 0, np.nan], "float32")})
    checkpoint.convert(source, target, "float8_e5m2")
    assert checkpoint.diff(source, target).equal
    with pytest.raises(errors.PrecisionError, match="'mask' holds -inf, which does not fit"):
        checkpoint.convert(source, target, "float8_e4m3fn")


@pytest.mark.parametrize(
    ("saved", "name", "options", "message"),
    [
        ("a.pt", "a.pth.tar", {}, "would turn it into safetensors"),
        ("a.npz", "weights", {}, "would turn it into safetensors"),
        ("a.safetensors", "a.bin", {}, "would turn it into pytorch"),
        ("a.safetensors", "a.safetensors", {"key": "model"}, "would lose 'ema'"),
        ("a.index.json", "a.index.json", {"key": "model"}, "would lose 'ema'"),
        ("a.safetensors", "a.safetensors", {"rename": {"^module": ""}}, "matches nothing"),
    ],
)
def test_what_converting_in_place_would_spoil_is_refused(saved, name, options, message, tmp_path):
    path = written(tmp_path / saved, {"model.w": GRID, "ema.w": GRID}).rename(tmp_path / name)
    before = path.read_bytes()
    with pytest.raises(nn.Error, match=message):
        checkpoint.convert(path, path, "float16", **options)
    assert path.read_bytes() == before


def test_a_target_is_not_named_like_a_format_that_it_lacks(source, tmp_path):
    with pytest.raises(errors.ArgumentError, match="does not write the format"):
        checkpoint.convert(written(source, {"w": GRID}), tmp_path / "model.onnx")
