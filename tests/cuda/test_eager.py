"""The CUDA path: on a stand-in everywhere, and on a real GPU where there is one."""

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from tests.autograd.op_table import ROWS
from tests.backends.test_kernels import assert_divides_like_numpy
from tests.cuda import stand_in
from tests.helpers import Classifier, assert_close, assert_equal, batch, fingerprint, training_step


def no_driver():
    raise RuntimeError("cudaErrorInsufficientDriver")


@pytest.mark.parametrize(
    ("module", "device", "message"),
    [
        (None, "cuda", r'needs CuPy.*pip install "\.\[cuda13\]"'),
        (stand_in.StandIn(no_driver), "cuda", "needs an NVIDIA GPU.*Install the NVIDIA driver"),
        (stand_in.StandIn(), "cuda:2", "finds 2 GPU"),
        (None, "gpu", 'expected the device "cpu", "cuda"'),
    ],
)
def test_what_is_missing_is_named(module, device, message, install):
    install(module)
    for ask in (lambda: nn.tensor(1, device=device), lambda: Classifier().to(device)):
        with pytest.raises(errors.DeviceError, match=message):
            ask()


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-5), ("float16", 4e-3), ("bfloat16", 3e-2)]
)
def test_ops_match_the_cpu(row, dtype, tolerance, cuda):
    results, on_host = (row.run(*row.tensors(dtype, device)) for device in (cuda, "cpu"))
    for ours, expected in zip(results, on_host, strict=True):
        assert (ours.device, ours.dtype) == (cuda, expected.dtype)
        assert_close(ours, expected, tolerance, tolerance)


@pytest.mark.parametrize("options", [{}, {"clip_norm": 0.5, "on_nonfinite": "skip"}])
def test_training_matches_the_cpu_and_its_state_follows_a_move(options, cuda, mode):
    models = [Classifier().build(0), Classifier().to(cuda).build(0)]
    optimizers = [nn.optim.AdamW(model, lambda step: 0.01, **options) for model in models]
    host, moving = (mode(training_step(*pair)) for pair in zip(models, optimizers, strict=True))
    for number, device in enumerate([cuda, cuda, "cpu", cuda]):
        models[1].to(device)
        loss = moving(*batch(number))
        assert loss.device == device
        assert_close(loss, host(*batch(number)), 1e-4)
    assert {x.device for name, x in nn.walk(optimizers[1]) if name.startswith("state")} == {cuda}


def test_a_checkpoint_is_the_same_from_either_device(cuda, tmp_path):
    Classifier().to("bfloat16").build(0).save(tmp_path / "host")
    Classifier().to(cuda, "bfloat16").build(0).save(tmp_path / "device")
    assert (tmp_path / "host").read_bytes() == (tmp_path / "device").read_bytes()
    assert Classifier().to(cuda).load(tmp_path / "host").copy().head.weight.device == cuda


def test_gradients_cross_back_to_the_host(cuda):
    x = nn.tensor([1.0, 2.0], requires_grad=True)
    gradient = (x.to(cuda) ** 2).sum().backward()[x]
    assert (gradient.device, gradient.tolist()) == ("cpu", [2, 4])


def test_mixing_devices_names_both(cuda):
    with pytest.raises(errors.DeviceError, match="cuda:0 and cpu"):
        nn.ones(1, device=cuda) + nn.ones(1)
    assert_equal(np.ones(1) + nn.ones(1, device=cuda), [2])


def test_an_index_out_of_range_does_not_wrap(cuda):
    with pytest.raises(IndexError, match="index 3"):
        nn.arange(3, device=cuda)[[3]]


def test_a_failed_move_leaves_the_model_whole(install, monkeypatch):
    module, uploads = stand_in.StandIn(), iter(range(3))
    upload = module.asarray

    def until_full(values):
        if next(uploads, None) is None:
            raise MemoryError
        return upload(values)

    monkeypatch.setattr(module, "asarray", until_full)
    install(module)
    model = Classifier().build(0)
    before = fingerprint(model)
    with pytest.raises(MemoryError):
        model.to("cuda")
    assert fingerprint(model) == before


def test_a_sparse_batch_moves(cuda):
    layer, batch = nn.SparseLinear(3, 2).build(0), nn.SparseBatch([[2, -1]], 3, [[2.0, 1.0]])
    expected = layer(batch)
    assert_close(layer.to(cuda)(batch.to(cuda)), expected)
    assert_equal(batch.to(cuda).to("cpu").to_scipy().toarray(), [[0, 0, 2]])


def test_dlpack_stays_on_the_device(cuda):
    x = nn.tensor([1.0, 2.0], "bfloat16", cuda)
    twin = nn.from_dlpack(x)
    assert (twin.device, twin.dtype, twin.tolist()) == (cuda, x.dtype, [1, 2])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_floor_division_has_numpys_bits(dtype, mode, cuda):
    assert_divides_like_numpy(mode(lambda x, y: (x // y, x % y)), dtype, cuda)


def test_segment_maxima_keep_nan_and_all_of_int64(cuda):
    for values in ([-(2**62) - 1, -(2**63), 2**62 + 1, -1], [-2.0, -3.0, np.nan, 1.0]):
        top = nn.segment_max(nn.tensor(values, device=cuda), [0, 0, 2, 2], 3)
        np.testing.assert_array_equal(top.numpy(), [values[0], 0, values[2]])
