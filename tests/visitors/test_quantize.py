import copy
import pickle

import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from nnkit import functional as F
from nnkit.checkpoint import scaled
from nnkit.ops import quantization
from tests.helpers import Holder, assert_close, assert_equal, fingerprint, forcing
from tests.quantized import (
    IDS,
    SCHEMES,
    Net,
    assert_near,
    parts,
    schemes,
    without_kernels,  # noqa: F401 (a fixture)
)

each_scheme = pytest.mark.parametrize(("dtype", "group"), SCHEMES)
WEIGHTS = ["embed.weight", "up.weight", "down.weight"]


def holding(values):
    layer = nn.Linear(*values.shape[::-1], bias=False).to(values.dtype)
    layer.weight.assign(values)
    return layer


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, "float32")


def decoded(state, name):
    """The format, as the manual describes it."""
    integers, (bits, group, width) = state[name].astype(int), state[f"{name}_layout"]
    if bits == 4:
        runs = integers.reshape(len(integers), -1, 16)
        integers = np.concatenate([runs % 16, runs // 16], 2).reshape(len(integers), -1) - 8
    assert not integers[:, width:].any()
    scales = state[f"{name}_scale"].astype("float32").repeat(group or width, 1)
    return integers[:, :width].astype("float32") * scales[:, :width]


@each_scheme
@pytest.mark.parametrize("width", [1, 31, 64, 100])
def test_a_weight_reads_as_what_its_integers_and_scales_stand_for(dtype, group, width):
    layer = holding(values := normal(9, width))
    weight, empty = layer.weight, nn.Linear(width, 9).quantize(dtype, group=group).weight
    state = layer.quantize(dtype, group=group).state_dict()
    assert layer.weight is weight
    assert (weight.shape, weight.dtype, weight.frozen) == (values.shape, values.dtype, True)
    assert weight.nbytes == empty.nbytes == state["weight"].nbytes + state["weight_scale"].nbytes
    assert_equal(weight, decoded(state, "weight"))
    assert_near(weight, nn.tensor(values), 0.01 if dtype == "int8" else 0.13)
    assert_near(layer(x := normal(3, width)), x @ weight.T)


@pytest.mark.parametrize(("dtype", "width", "steps"), [("int4", 32, -8), ("int8", 128, 127)])
def test_the_search_beats_the_maximum(dtype, width, steps):
    x = normal(200, width)
    scales = np.take_along_axis(x, abs(x).argmax(1)[:, None], 1) / steps
    plain = np.rint(x / scales).clip(None, 7 if steps < 0 else None) * scales
    found = holding(x).quantize(dtype).weight.numpy()
    assert np.square(found - x).sum() < 0.97 * np.square(plain - x).sum()


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_kernels_and_blocks_change_no_byte(dtype, monkeypatch):
    values = normal(300, 96) * np.logspace(-44, 37, 300, dtype="float32")[:, None]
    values[::7], values[1::7] = values[::7].round(), abs(values[1::7, :1])  # candidates that tie
    with forcing("native") as names:
        expected = parts(holding(values).quantize(dtype))
    assert "quantize" in names
    monkeypatch.setattr(scaled, "BLOCK", 1000)
    with forcing("op by op"):
        assert parts(holding(values).quantize(dtype)) == expected


@each_scheme
@pytest.mark.parametrize("floats", ["float16", "bfloat16", "float32"])
def test_extreme_values_stay_finite_and_zeros_stay_zero(dtype, group, floats):
    largest = quantization.LARGEST[floats]
    rows = [[0, 0], [1e-45, -1e-42], [largest, -largest], [-largest, largest / 3], [5, 0]]
    values = nn.tensor(rows, "float64").to(floats).numpy()
    found = holding(values).quantize(dtype, group=group).weight.numpy().astype("float64")
    assert_close(found, values, 0.15 if dtype == "int4" else 0.01, 1e-38)
    assert not found[0].any()
    assert not found[4, 1]


@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e300])
def test_a_value_that_cannot_be_quantized_is_refused_by_name(dtype, value):
    model = Net().to("float64").build(0)
    model.down.weight.assign(model.down.weight.index_assign((3, 40), value))
    before = fingerprint(model)
    with pytest.raises(errors.PrecisionError, match=r"'down\.weight' holds .*keep that tensor"):
        model.quantize(dtype)
    assert (fingerprint(model), schemes(model)) == (before, {})
    assert model.num_parameters(trainable=True) == model.num_parameters()

    before = parts(model.quantize(dtype, keep="down"))
    assert list(schemes(model)) == WEIGHTS[:2]
    with pytest.raises(errors.PrecisionError, match="the assigned value holds"):
        model.up.weight.assign(value)
    broken = Net().to("float64").build(1).state_dict() | {"up.weight": np.full((45, 70), value)}
    with pytest.raises(errors.CheckpointError, match=r"'up\.weight' holds"):
        model.load_state_dict(broken)
    assert parts(model) == before


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.quantize("int16"), '"int8" or "int4"'),
        (lambda x: x.quantize("int4", group=48), "a multiple of 32"),
        (lambda x: x.quantize("int4", group=0), "a multiple of 32"),
        (lambda x: x.quantize("int4", keep="*"), "no weight is left"),
        (lambda x: x.quantize("int4", keep="dwon"), "dwon"),
        (lambda x: x.dequantize("int8"), "a floating dtype"),
    ],
)
def test_wrong_arguments(call, message):
    with pytest.raises(nn.Error, match=message):
        call(Net())


def test_which_fields_are_taken():
    class Wide(nn.Linear):
        pass

    model = Holder(
        net=Net(),
        wide=Wide(4, 4),
        v_proj=nn.Linear(4, 4),
        bag=nn.EmbeddingBag(4, 4),
        packed=nn.MultiheadAttention(4, 2),
        apart=nn.MultiheadAttention(4, 2, kdim=3),
        lora=nn.LoRA(nn.Linear(4, 4)),
        left=[nn.Conv1d(4, 4, 1), nn.Linear(0, 4), nn.Linear(4, 0), nn.Embedding(4, 4, max_norm=1)],
        exact=nn.Linear(4, 4),
    )
    model.exact.weight = nn.Parameter((4, 4), nn.init.zeros, full_precision=True)
    eight = "net.embed.weight v_proj.weight bag.weight apart.v_proj_weight"
    four = """net.up.weight net.down.weight wide.weight packed.in_proj_weight packed.out_proj.weight
        apart.q_proj_weight apart.k_proj_weight apart.out_proj.weight lora.base.weight"""
    expected = dict.fromkeys(eight.split(), (8, 32)) | dict.fromkeys(four.split(), (4, 32))
    assert schemes(model.quantize("int4", copy=True).build(0)) == expected
    assert not schemes(model)


READS = {
    "product": lambda w: normal(2, 70) @ w.T,
    "slice": lambda w: w[2:5],
    "composite": lambda w: F.softmax(w),
    "joined": lambda w: nn.concatenate([w, w]),
    "cast": lambda w: w.to("float64"),
    "tensor": nn.tensor,
    "array": np.asarray,
    "dlpack": np.from_dlpack,
    "list": lambda w: w.tolist(),
    "field": lambda w: nn.Parameter.of(w),
}


@pytest.mark.parametrize("read", READS)
def test_any_code_sees_the_values(read):
    model = Net().build(0).quantize("int4")
    expected = nn.tensor(decoded(model.state_dict(), "up.weight"))
    assert_equal(READS[read](model.up.weight), READS[read](expected))
    assert model.up.weight.scheme == (4, 32)


X = normal(5, 2, 40)
LAYERS = {
    "linear": (lambda: nn.Linear(40, 7), [X]),
    "embedding": (lambda: nn.Embedding(11, 40), [IDS]),
    "no indices": (lambda: nn.Embedding(11, 40), [IDS[:0]]),
    "bag": (lambda: nn.EmbeddingBag(11, 40, padding_idx=3), [IDS]),
    "bag with offsets": (lambda: nn.EmbeddingBag(11, 40, mode="max"), [IDS[0], [0, 2]]),
    "self-attention": (lambda: nn.MultiheadAttention(40, 2), [X, X, X]),
    "cross-attention": (lambda: nn.MultiheadAttention(40, 2), [X, X[:3], -X[:3]]),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("floats", ["float32", "bfloat16"])
@pytest.mark.parametrize(("dtype", "group"), SCHEMES[:3])
def test_layers_never_make_the_whole_matrix(layer, floats, dtype, group, monkeypatch):
    make, inputs = LAYERS[layer]
    model = make().build(0).quantize(dtype, group=group).to(floats)
    expected = model.copy().dequantize(floats)(*inputs)
    monkeypatch.delattr(quantization, "dequantized")
    found = model(*inputs)
    assert_near(*((x[0] if isinstance(x, tuple) else x) for x in (found, expected)))


def test_layers_check_and_promote_as_with_floats():
    model = Net().build(0).quantize("int4").to("bfloat16")
    assert model.up(nn.ones(70)).dtype == "float32"
    assert model.up(np.ones(70, int)).dtype == "bfloat16"
    with pytest.raises(errors.ShapeError, match="last axis has size 70"):
        model.up(nn.ones(69))
    with pytest.raises(errors.OutOfRangeError, match="embedding table"):
        model([11])


def test_kernels_take_the_parts_as_inputs_and_notice_each_change():
    layer, x = nn.Linear(40, 7).build(0).freeze(), normal(3, 40)
    other, compiled = nn.Linear(40, 7).quantize("int4").build(1), nn.compile(layer)
    for change, traces in [
        (lambda: None, 1),
        (lambda: layer.quantize("int4"), 2),
        (lambda: layer.load_state_dict(other.state_dict()), 2),
        (lambda: layer.weight.assign(normal(7, 40)), 2),
        (lambda: layer.dequantize(), 2),
    ]:
        change()
        assert_near(compiled(x), layer(x))
        assert compiled.traces == traces
        assert ("uint8[7, 32] = input()" in compiled.explain()) == bool(layer.weight.scheme)

    read = nn.compile(lambda: other.weight[:2])
    for _ in range(2):
        assert_equal(read(), other.weight.numpy()[:2])
        nn.visitors.copy_into(layer, other)
    with pytest.raises(errors.CompileError, match="a quantized field cannot change"):
        nn.compile(lambda: other.weight.assign(0))()


@each_scheme
def test_an_empty_model_quantizes_values_as_they_come(dtype, group):
    expected = parts(Net().build(0).quantize(dtype, group=group))
    floats = Net().build(0)
    for fill in (
        lambda x: x.build(0),
        lambda x: x.build(1).reset(0),
        lambda x: x.load_state_dict(floats.state_dict()),
        lambda x: nn.visitors.copy_into(floats, x),
    ):
        assert parts(model := fill(Net().quantize(dtype, group=group))) == expected
        assert model.head.weight is model.embed.weight
    assert not schemes(Net().quantize(dtype).dequantize().build(0))


KEEPING = {
    "copy": lambda x: x.copy(),
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "again": lambda x: x.quantize("int4"),
    "state dict": lambda x: Net().quantize("int4").load_state_dict(x.state_dict()),
    "copy_into": lambda x: nn.visitors.copy_into(x, Net().quantize("int4")),
    "average": lambda x: nn.visitors.average(x, x.copy()),
    "to": lambda x: x.to("float16", exceptions={"*.bias": None}).to("float32"),
}


@pytest.mark.parametrize("operation", KEEPING)
def test_operations_keep_every_byte_and_the_ties(operation):
    before = parts(model := Net().build(0).quantize("int4"))
    result = KEEPING[operation](model)
    assert parts(result) == before
    assert result.head.weight is result.embed.weight
    assert result.up.weight.frozen
    assert not result.dequantize().up.weight.frozen


def test_visitors_keep_the_scheme_and_a_swap_exchanges_it():
    class Halve(nn.Visitor):
        def visit_tensor(self, name, tensor):
            return tensor / 2

    model, floats = Net().build(0).quantize("int4"), Net().build(1)
    halved = Halve().map(model)
    assert schemes(halved) == schemes(model)
    assert_near(halved.up.weight * 2, model.up.weight, 0.01)
    before = parts(model), parts(floats)
    nn.visitors.swap(model, floats)
    assert (parts(floats), parts(model)) == before
    assert (floats.up.weight.frozen, model.up.weight.frozen) == (True, False)


def test_a_narrower_dtype_must_hold_the_values():
    layer = holding(normal(2, 3) * 1e6).quantize("int4")
    for convert in (layer.to, layer.dequantize):
        with pytest.raises(errors.PrecisionError, match=r"'weight' holds .* float16"):
            convert("float16")
    assert layer.to("bfloat16").weight.numpy().dtype == "bfloat16"


def test_summary_and_diff():
    floats = Net().build(0)
    model = floats.quantize("int4", copy=True)
    row = next(x for x in model.summary().splitlines() if x.startswith("up.weight"))
    assert row.endswith(f"{45 * (48 + 3 * 2):,}  int4 in groups of 32, frozen")
    assert "int8 in groups of 32" in repr(model)
    assert model.num_parameters() == floats.num_parameters()
    differences = nn.visitors.diff(floats, model)
    assert list(differences) == WEIGHTS
    assert_close(differences["up.weight"].largest, abs(floats.up.weight - model.up.weight).max())
    found = nn.visitors.diff(model, model.copy().dequantize())["up.weight"]
    assert found[:3] == ("dtype", "int4 in groups of 32", "float32")


def test_freezing():
    model = Net().build(0).freeze("up").quantize("int8").freeze("down.weight")
    with pytest.raises(errors.GradientError, match=r"'embed\.weight' is quantized.*dequantize\(\)"):
        model.unfreeze()
    with pytest.raises(errors.GradientError, match="is quantized"):
        model.embed.weight.requires_grad = True
    assert model.up.bias.frozen
    model.quantize("int4").dequantize()
    assert [x.weight.frozen for x in (model.embed, model.up, model.down)] == [False, True, True]
    assert model.up.weight in model.unfreeze()(IDS).sum().backward()


def test_an_optimizer_and_an_ema_from_before():
    model = Net().build(0)
    optimizer, ema = nn.optim.Adam(model, 0.01), nn.EMA(model, 0.5)
    optimizer.step(model(IDS).square().mean().backward())
    stale, average = model(IDS).square().mean().backward(), ema.model.up.weight.detach()
    weight, bias = model.quantize("int4").up.weight.numpy(), model.up.bias.numpy()
    optimizer.step(stale)
    ema.update()
    assert_equal(model.up.weight, weight)
    assert (model.up.bias.numpy() != bias).all()
    assert_close(ema.model.up.weight, (average + weight) / 2)
    for source in (model, Net().quantize("int4")):
        assert not schemes(nn.EMA(source).model)
    optimizer.step(model.dequantize()(IDS).square().mean().backward())
    assert (model.up.weight.numpy() != weight).any()


@pytest.mark.parametrize("is_quantized_first", [True, False])
def test_lora_trains_on_a_quantized_base(is_quantized_first):
    model = Net().build(0).freeze("embed", "norm")
    model = model.quantize("int4") if is_quantized_first else model
    model.up, model.down = nn.LoRA(model.up), nn.LoRA(model.down)
    base = parts(model.quantize("int4").build(0).up.base)
    twin = model.copy().dequantize()
    assert twin.num_parameters(trainable=True) == model.num_parameters(trainable=True) == 1840

    def gradients(net):
        return F.cross_entropy(net(IDS).reshape(-1, 11), IDS.ravel()).backward()

    assert_near(gradients(model)[model.up.lora_b], gradients(twin)[twin.up.lora_b], 0.1)
    optimizer = nn.optim.Adam(model, 0.02)
    for _ in range(20):
        optimizer.step(gradients(model))
    assert_equal(model(IDS).argmax(-1), IDS)
    assert parts(model.up.base) == base
    merged = model.up.merge()
    assert (merged.weight.scheme, merged.weight.frozen) == (None, True)
    assert_equal(merged.weight, model.up.weight)


def test_fit_resumes_on_a_quantized_base(tmp_path):
    def fitted(folder, epochs):
        model = nn.LoRA(nn.Linear(40, 3)).quantize("int4").build(0)
        batches = nn.train.Batches(normal(8, 40), np.arange(8) % 3, batch_size=4)
        optimizer = nn.optim.Adam(model, 0.01)

        def loss(model, x, y):
            return F.cross_entropy(model(x), y)

        nn.train.fit(
            model, optimizer, loss, batches, epochs, None, tmp_path / folder, progress=False
        )
        return parts(model)

    assert fitted("stopped", 1) != (expected := fitted("whole", 2))
    assert fitted("stopped", 2) == expected
