import pytest

import nnkit as nn
from nnkit.checkpoint.specs import DTYPES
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


def bits(tensor):
    plain = tensor.detach().resolve_neg().resolve_conj().contiguous().reshape(-1)
    return str(tensor.dtype)[6:], tuple(tensor.shape), plain.view(torch.uint8).numpy().tobytes()


def assert_same_bits(arrays, tensors):
    found = {name: (x.dtype.name, x.shape, x.tobytes()) for name, x in arrays.items()}
    assert found == {name: bits(tensor) for name, tensor in tensors.items()}


def awkward(dtypes):
    grid = torch.arange(24.0).reshape(4, 6)
    return {name: grid.to(getattr(torch, name), copy=True) for name in dtypes} | {
        "grid": grid,
        "tied": grid,
        "transposed": grid.T,
        "window": grid[1:3, ::2],
        "expanded": grid[0].expand(3, 6),
        "negated": torch.complex(grid, grid + 1).conj().imag,
        "conjugated": torch.complex(grid, grid + 1).conj(),
        "parameter": torch.nn.Parameter(grid + 1),
        "number": torch.tensor(7),
        "empty": torch.zeros(0, 3),
    }


WHOLE_BYTES = [name for name, (_, width) in DTYPES.items() if width >= 8]


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("zipped", [True, False])
def test_what_torch_saves_is_read(zipped, protocol, tmp_path):
    state = awkward(WHOLE_BYTES)
    options = {"_use_new_zipfile_serialization": zipped, "pickle_protocol": protocol}
    torch.save(state, tmp_path / "x.pth", **options)
    for mmap in (False, True):
        assert_same_bits(nn.checkpoint.read(tmp_path / "x.pth", mmap=mmap), state)
    assert nn.checkpoint.inspect(tmp_path / "x.pth").ties == {"tied": "grid"}


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_loads_what_is_converted(mmap, tmp_path):
    torch.save(state := awkward(WHOLE_BYTES), tmp_path / "x.pt")
    nn.checkpoint.convert(tmp_path / "x.pt", tmp_path / "x.safetensors")
    assert {name: bits(x) for name, x in stock.load_file(tmp_path / "x.safetensors").items()} == {
        name: bits(x) for name, x in state.items() if name != "tied"
    }
    nn.checkpoint.convert(tmp_path / "x.safetensors", tmp_path / "back.pt")
    back = torch.load(tmp_path / "back.pt", weights_only=True, mmap=mmap)
    assert_same_bits(nn.checkpoint.read(tmp_path / "x.pt"), back)
    assert back["tied"].data_ptr() == back["grid"].data_ptr()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_training_checkpoint_loads_and_so_does_a_pickled_model(zipped, tmp_path):
    theirs, path = network(torch.nn), tmp_path / "run.ckpt"
    optimizer = torch.optim.AdamW(theirs.parameters())
    theirs(x := torch.tensor(batch()[0])).sum().backward()
    optimizer.step()
    run = {"epoch": 3, "model": theirs.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(run, path, _use_new_zipfile_serialization=zipped)
    assert_close(network(nn).load(path)(x.numpy()), theirs(x).detach(), 1e-5, 1e-5)
    torch.save(theirs, path, _use_new_zipfile_serialization=zipped)
    assert_close(network(nn).load(path)(x.numpy()), theirs(x).detach(), 1e-5, 1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_is_refused_and_its_state_dict_is_read(tmp_path):
    torch.jit.script(layer := torch.nn.Linear(2, 3)).save(tmp_path / "script.pt")
    with pytest.raises(nn.errors.FormatError, match=r"TorchScript.*export its tensors"):
        nn.checkpoint.read(tmp_path / "script.pt")
    torch.save(torch.jit.load(tmp_path / "script.pt").state_dict(), tmp_path / "state.pt")
    assert nn.Linear(2, 3).load(tmp_path / "state.pt").weight.tolist() == layer.weight.tolist()
