"""Each repair that an error about files suggests works, and gives the right numbers."""

import json
from pathlib import Path

import numpy as np
import pytest

import nnkit as nn
from nnkit import checkpoint
from nnkit.checkpoint import average, convert, quantize, read, write
from nnkit.checkpoint.formats import listing, shards
from nnkit.cli.main import main
from tests.checkpoint.samples import GRID, flip, raw_safetensors, written
from tests.helpers import assert_close

X = {"x": GRID}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def refused(advice):
    return pytest.raises(nn.Error, match=advice)


def values(path="out", **options):
    convert(path, "floats", dequantize=True, **options)
    return read("floats")


@pytest.mark.parametrize(
    ("advice", "wrong", "right"),
    [
        ("needs another suffix", {"path": "out.npz", "max_shard_size": 99}, {"max_shard_size": 99}),
        ('such as "500MB"', {"max_shard_size": "big"}, {"max_shard_size": "500MB"}),
        ("allow larger ones", {"max_shard_size": 48}, {"max_shard_size": 96}),
        (r"use str\(\)", {"metadata": {"epoch": 3}}, {"metadata": {"epoch": str(3)}}),
        ("use another", {"metadata": {"nnkit.version": "2"}}, {"metadata": {"version": "2"}}),
        ("use another string", {"arrays": {"__metadata__": GRID}}, {}),
        ("rename it", {"path": "out.npz", "arrays": {"x\0": GRID}}, {"path": "out.npz"}),
        ("rename it", {"path": "out.pt", "arrays": {"x" * 5000: GRID}}, {"path": "out.pt"}),
    ],
)
def test_writing(advice, wrong, right, monkeypatch):
    monkeypatch.setattr(shards, "MOST_SHARDS", 2)
    usual = {"path": "out", "arrays": dict.fromkeys("xyz", GRID)}
    with refused(advice):
        write(**usual | wrong)
    write(**usual | right)
    assert_close(read((usual | right)["path"])["x"], GRID)


@pytest.mark.parametrize(
    ("tool", "arrays", "advice", "wrong", "right"),
    [
        (convert, {"y": GRID * 1e9}, "use a wider", {"dtype": "float16"}, {"keep": "y"}),
        (convert, {"y": GRID * 1e9}, "use a wider", {"dtype": "float16"}, {"dtype": "float32"}),
        (convert, {"y": GRID}, "narrow the patterns", {"drop": "*"}, {"drop": "y"}),
        (convert, {}, r"end it in \.safetensors", {"target": "a.h5"}, {"target": "a.safetensors"}),
        (quantize, {}, "smaller multiplier", {"multiplier": 100}, {"multiplier": 10}),
        (quantize, {"y": GRID + np.inf}, "keep that tensor", {}, {"keep": "y"}),
        (
            quantize,
            {"x_scale": GRID[0]},
            "keep the tensor it scales",
            {"only": "x"},
            {"only": "x_scale", "keep": "x"},
        ),
        (quantize, {"x": GRID.ravel()}, "with `only`", {}, {"only": "x"}),
        (quantize, {}, "narrow their", {"multiplier": {"*": 2, "x": 4}}, {"multiplier": {"x": 4}}),
    ],
)
def test_tools(tool, arrays, advice, wrong, right):
    arguments = {"source": written("in", X | arrays), "target": "out"} | wrong
    with refused(advice):
        tool(**arguments)
    found = values(tool(**arguments | right).path)
    for name in (X | arrays).keys() - {right.get("drop")}:
        assert_close(found[name], (X | arrays)[name], atol=0.05)


def test_integers_are_made_by_quantizing_and_scales_keep_their_place():
    with refused("For integers, quantize"):
        convert(written("in", X | {"x_scale": GRID[0], "y": GRID}), "out", "int8")
    with refused("rename that"):
        quantize("in", "out")
    convert("in", "in", rename={"x_scale": "gain"})
    quantize("in", "out", "int8")
    with refused("keep it"):
        convert("out", "out", drop=["y", "x_scale"])
    convert("out", "out", drop="y")
    assert_close(values()["x"], GRID, atol=0.05)


@pytest.mark.parametrize(
    ("advice", "extras", "repair"),
    [
        ("or drop it", [{"n": np.arange(2)}, {"n": np.ones(2, int)}], {"drop": "n"}),
        ("rename or drop them", [{"m": GRID}, {"n": GRID}], {"drop": "[mn]"}),
        ("rename or drop them", [{"m": GRID}, {"n": GRID}], {"rename": {"[mn]": "y"}}),
    ],
)
def test_averaging(advice, extras, repair):
    sources = [written(f"in{n}", {"x": GRID * 2 * n} | extra) for n, extra in enumerate(extras)]
    with refused(advice):
        average("out", sources)
    average("out", [convert(path, path, **repair).path for path in sources])
    assert_close(read("out")["x"], GRID)


def test_a_target_that_is_refused():
    sources = [written(f"in{n}", {"a.x": GRID * n, "b.x": GRID}) for n in range(3)]
    with refused("name the target first, or delete that one"):
        average(*sources)
    average("out", *sources)
    Path("in0").unlink()
    average(*sources)
    assert_close([read(path)["a.x"] for path in ("out", "in0")], [GRID, GRID * 1.5])
    with refused("choose another target"):
        convert("in1", "in1", key="a")
    assert_close(read(convert("in1", "part", key="a").path)["x"], GRID)


def test_a_folder_that_is_unclear():
    write("a.npz", X)
    write("b.npz", {"x": -GRID})
    with refused(r"name one of 'a\.npz', 'b\.npz'"):
        read(".")
    assert_close(read("a.npz")["x"], GRID)
    Path("b.npz").unlink()
    Path("a.npz").rename("\x1b.npz")
    with refused("rename it"):
        read(".")
    Path("\x1b.npz").rename("c.npz")
    assert_close(read(".")["x"], GRID)


def test_shards_in_a_subfolder():
    write("sub/", X)
    index = Path("model.safetensors.index.json")
    index.write_text(json.dumps({"weight_map": {"x": "sub/model.safetensors"}}))
    with refused("put the shards beside the index, and give only their names"):
        read(index)
    Path("sub/model.safetensors").rename("part")
    index.write_text(json.dumps({"weight_map": {"x": "part"}}))
    assert_close(read(index)["x"], GRID)


def test_an_edited_or_closed_file():
    flip(written(Path("in"), X), GRID)
    with refused("pass verify=False"):
        read("in")
    with checkpoint.open("in", verify=False) as file:
        assert_close(file["x"].ravel(), [*range(11), 2.75])
    with refused("inside its `with` block"):
        file["x"]


def test_packed_values():
    raw_safetensors(Path("in"), {"x": {"dtype": "F4", "shape": [4], "data_offsets": [0, 2]}}, b"ab")
    with refused("use safetensors"):
        convert("in", "out.npz")
    with checkpoint.open(convert("in", "out.safetensors").path) as file:
        with refused(r"\.entries\[name\]\.blocks\(\)"):
            file["x"]
        assert b"".join(file.entries["x"].blocks()) == b"ab"


def test_archives_that_are_saved_again(monkeypatch):
    monkeypatch.setattr(listing, "_FREE_BYTES", 0)
    large = np.ones(100_000)
    np.savez_compressed("a.npz", x=large)
    np.savez("b.npz", x=large, note="text")
    np.save("c.npy", large)
    for path, advice in (("a.npz", "uncompressed"), ("b.npz", "without it"), ("c.npy", "export")):
        with refused(advice):
            read(path)
    np.savez("out.npz", x=np.load("c.npy"))
    assert_close(read("out.npz")["x"], large)


def test_names_that_differ(capsys):
    assert main(["diff", written("a", {"model.x": GRID}), written("b", X)]) == 1
    assert "pass --rename or --key" in capsys.readouterr().out
    for option in (["--rename", r"model\.="], ["--key", "model"]):
        assert main(["diff", "a", "b", *option]) == 0
