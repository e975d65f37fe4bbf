import pytest

import nnkit as nn
from tests.quantized import IDS, Net, assert_near, parts


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_a_quantized_model_moves_and_runs(dtype, cuda, tmp_path):
    host = Net().build(0).quantize(dtype)
    host.save(tmp_path / "host")
    for model in (
        host.to(cuda, copy=True),
        Net().build(0).to(cuda).quantize(dtype),
        Net().to(cuda).quantize(dtype).load(tmp_path / "host"),
    ):
        assert {x.device for _, x in nn.walk(model)} == {cuda}
        assert parts(model) == parts(host)
    assert_near(model(IDS), host(IDS))
    model.save(tmp_path / "gpu")
    assert (tmp_path / "gpu").read_bytes() == (tmp_path / "host").read_bytes()
    assert parts(model.to("cpu")) == parts(host)


def test_a_quantized_layer_compiles(cuda):
    host = nn.Linear(40, 3).build(0).quantize("int4")
    compiled, x = nn.compile(host.to(cuda, copy=True)), nn.arange(80.0).reshape(2, 40)
    assert_near(compiled(x.to(cuda)), host(x))
    assert "uint8[3, 32] = input()" in compiled.explain()
