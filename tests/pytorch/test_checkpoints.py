import pytest

import nnkit as nn
from tests.helpers import assert_close, assert_equal, batch, fingerprint
from tests.pytorch.networks import network

torch = pytest.importorskip("torch")
stock = pytest.importorskip("safetensors.torch")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_checkpoints_pass_both_ways(dtype, tmp_path):
    ours, theirs = network(nn).to(dtype).build(0), network(torch.nn).to(getattr(torch, dtype))
    ours.save(tmp_path / "ours")
    theirs.load_state_dict(stock.load_file(tmp_path / "ours"), strict=True)
    stock.save_file(theirs.state_dict(), tmp_path / "theirs")
    returned = network(nn).to(dtype)
    assert not nn.load(returned, tmp_path / "theirs").cast
    for _, original, copy in nn.walk(ours, returned):
        assert_equal(copy, original)
    assert (
        fingerprint(returned.reset().load_state_dict(theirs.state_dict()))[0]["0.weight"]
        == fingerprint(ours)[0]["0.weight"]
    )
    x = batch()[0]
    assert_close(returned.to("float32")(x), theirs.float()(torch.tensor(x)).detach(), 1e-5, 1e-5)


def test_a_float8_file_loads(tmp_path):
    stock.save_file({"w": torch.tensor([0.5, -448]).to(torch.float8_e4m3fn)}, tmp_path / "file")
    field = nn.Parameter((2,), nn.init.zeros)
    assert nn.load({"w": field}, tmp_path / "file").cast == ["w"]
    assert_equal(field, [0.5, -448])
