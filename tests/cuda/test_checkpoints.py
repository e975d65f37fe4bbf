"""Checkpoints stream to and from a GPU, a block at a time."""

import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from nnkit.checkpoint.blocks import BLOCK
from tests.checkpoint.samples import SUFFIXES, assert_identical, flip
from tests.cuda import stand_in
from tests.helpers import Classifier, batch, fingerprint, training_step

SHAPES = [(), (0, 3), (5,), (BLOCK + 3,), (3, BLOCK // 2 + 1), (2, BLOCK + 1)]


def buffers(dtype, device, seed=None):
    tree = {str(n): nn.Buffer(shape, nn.init.zeros, dtype) for n, shape in enumerate(SHAPES)}
    if seed is not None:
        draw = np.random.default_rng(seed).integers
        values = {
            name: np.asarray(draw(0, 99, x.shape)).astype(x.dtype) for name, x in tree.items()
        }
        nn.visitors.load_state_dict(tree, values)
    return nn.visitors.convert(tree, device)


@pytest.mark.parametrize("name", ["a.safetensors", "a.safetensors.index.json", "a.npz", "a.pt"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool"])
def test_either_device_writes_and_reads_the_same_file(name, dtype, cuda, tmp_path):
    nn.save(host := buffers(dtype, "cpu", 0), path := tmp_path / name)
    expected = path.read_bytes()
    nn.save(buffers(dtype, cuda, 0), path)
    assert path.read_bytes() == expected
    nn.load(loaded := buffers(dtype, cuda), path, mmap=True)
    assert {field.device for field in loaded.values()} == {cuda}
    assert_identical(nn.visitors.state_dict(loaded), nn.visitors.state_dict(host))


def test_casts_scales_and_transforms_apply_on_the_way(cuda, tmp_path):
    nn.Linear(600, 600).build(0).save(path := tmp_path / "a")
    nn.checkpoint.quantize(path, small := tmp_path / "b")
    for source, options in ((path, {}), (small, {}), (path, {"transform": {"*": np.transpose}})):
        ours, host = (nn.Linear(600, 600).to(x, "float16") for x in (cuda, "cpu"))
        assert ours.load(source, **options).weight.device == cuda
        assert_identical(ours.state_dict(), host.load(source, **options).state_dict())


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_failed_load_changes_nothing(suffix, cuda, tmp_path):
    values = {"a": np.ones(3, "float32"), "b": np.arange(2 * BLOCK, dtype="float32")}
    nn.checkpoint.write(path := tmp_path / f"a{suffix}", values)
    tree = {name: nn.Buffer.of(nn.zeros(x.shape, device=cuda)) for name, x in values.items()}
    half = nn.visitors.convert(tree, "float16", copy=True)
    before = fingerprint([tree, half])
    with pytest.raises(errors.CheckpointError, match=r"'b' holds 65520\.0, which does not fit"):
        nn.load(half, path)
    flip(path, values["b"])
    with pytest.raises(errors.CheckpointError, match="'b' fails its checksum"):
        nn.load(tree, path)
    assert fingerprint([tree, half]) == before


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_host_holds_only_a_few_blocks(suffix, fake_cuda, tmp_path):
    """The stand-in's own arrays are host memory too, so a load may add one tensor's worth."""
    tree, path = [nn.Buffer.of(nn.ones(32 * BLOCK, device=fake_cuda))], tmp_path / f"a{suffix}"
    block, size = 4 * BLOCK, 4 * tree[0].size
    steps = [
        (lambda: nn.save(tree, path), 0),
        (lambda: nn.load(tree, path), size),
        (lambda: nn.visitors.load_state_dict(tree, {"0": tree[0]}), size),
    ]
    for step, on_device in steps:
        stand_in.PINNED.peak = 0
        tracemalloc.start()
        try:
            step()
            assert tracemalloc.get_traced_memory()[1] - on_device < 8 * block
        finally:
            tracemalloc.stop()
        assert block <= stand_in.PINNED.peak <= 4 * block


def test_a_run_resumes_on_the_gpu_and_loads_without_cupy(cuda, tmp_path):
    def new_run():
        return {"model": (model := Classifier().to(cuda)), "optimizer": nn.optim.AdamW(model)}

    first, second = nn.visitors.build(new_run(), 0), new_run()
    training_step(*first.values())(*batch(0))
    nn.save(first, path := tmp_path / "run")
    nn.load(second, path)
    for run in (first, second):
        training_step(*run.values())(*batch(1))
    assert fingerprint(first) == fingerprint(second)
    program = (
        "import sys; sys.modules['cupy'] = sys.modules['cupyx'] = None\n"
        "import nnkit as nn; from tests.helpers import Classifier\n"
        "nn.load({'model': (x := Classifier()), 'optimizer': nn.optim.AdamW(x)}, sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", program, path], check=True, cwd=Path(__file__).parents[2])
