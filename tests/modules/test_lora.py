import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from nnkit import functional as F
from nnkit.visitors import diff, named_gradients, replace
from tests.helpers import Classifier, assert_close, assert_equal, batch, tied_pair

X = np.linspace(-1, 1, 6, dtype="float32").reshape(2, 3)


def adapted(model, choice=nn.Linear, **options):
    """With adapters that do something."""
    model = replace(model, choice, lambda layer: nn.LoRA(layer, 2, **options)).build(1)
    for _, layer in nn.walk(model, of=nn.LoRA):
        layer.lora_b.assign(np.random.default_rng(0).normal(size=layer.lora_b.shape))
    return model


def test_only_adapters_train_and_they_start_as_no_change():
    model, x = Classifier().build(0).eval().freeze(), batch()[0]
    before = model(x)
    replace(model, nn.Linear, lambda layer: nn.LoRA(layer, 2, dropout=0.5)).build(1)
    assert_equal(model(x), before)
    assert not model.head.lora_dropout.training
    trained = named_gradients(model(x).sum().backward(), model)
    assert list(trained) == nn.visitors.select(model, "*lora_*")


def test_the_formula(mode):
    layer = adapted(nn.Linear(3, 3).build(0), alpha=8)
    weight = layer.base.weight.numpy() + 4 * layer.lora_b.numpy() @ layer.lora_a.numpy()
    assert_close(mode(layer)(X), X @ weight.T + layer.bias.numpy())
    assert layer.base.weight.frozen


def test_code_that_reads_the_weight_sees_and_trains_the_adapter():
    layer = adapted(nn.Linear(3, 3).build(0), alpha=8)
    called, read = layer(X), F.linear(X, layer.weight, layer.bias)
    assert_close(read, called)
    assert_close(nn.grad(read.sum(), layer.lora_a), nn.grad(called.sum(), layer.lora_a))


@pytest.mark.parametrize("layers", [1, 2])
def test_merging_restores_the_names_and_keeps_the_outputs(layers):
    model, x = Classifier().build(0).eval(), batch()[0]
    names = nn.visitors.names(model)
    for _ in range(layers):
        adapted(model)
    expected = model(x)
    replace(model, nn.LoRA, nn.LoRA.merge)
    assert nn.visitors.names(model) == names
    assert_close(model(x), expected, atol=1e-5)


def test_merging_leaves_what_the_weight_was_tied_to():
    model = adapted(tied_pair().build(0), "decoder")
    expected = model.encoder(X), model.decoder(X)
    replace(model, nn.LoRA, nn.LoRA.merge)
    assert_equal(model.encoder(X), expected[0])
    assert_close(model.decoder(X), expected[1])


def test_a_16_bit_base_is_merged_in_float32_and_cannot_overflow():
    layer = adapted(nn.Linear(3, 3).to("float16").build(0))
    exact = layer.to("float32", copy=True).merge().weight
    assert layer(X).dtype == layer.merge().weight.dtype == np.float16
    assert_equal(layer.merge().weight, exact.to("float16"))
    layer.lora_scale = 1e9
    with pytest.raises(errors.PrecisionError, match="merged weight"):
        layer.merge()


def test_an_adapter_is_saved_alone_with_its_scale(tmp_path):
    model = adapted(Classifier().build(0), alpha=8)
    model.save(tmp_path / "adapter.safetensors", only="*lora_*")
    other = replace(Classifier().build(0), nn.Linear, lambda layer: nn.LoRA(layer, 2))
    assert diff(model, other.load(tmp_path / "adapter.safetensors", only="*lora_*")) == {}


def test_a_layer_with_its_own_forward_is_adapted_but_not_merged():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layer = nn.LoRA(Doubled(3, 3), 2).build(0)
    assert_equal(layer(X), layer.base(X))
    with pytest.raises(errors.StructureError, match="forward of its own"):
        layer.merge()


@pytest.mark.parametrize("arguments", [(nn.ReLU(), 2), (None, 0), (None, 1.5), (None, 2, 1, 7)])
def test_bad_arguments_freeze_nothing(arguments):
    layer = nn.Linear(3, 3)
    with pytest.raises(nn.Error):
        nn.LoRA(arguments[0] or layer, *arguments[1:])
    assert not layer.weight.frozen


def test_every_adapter_in_a_transformer_layer_counts():
    model = adapted(nn.TransformerEncoderLayer(4, 2, 8).build(0).eval().freeze())
    x = np.random.default_rng(0).normal(size=(3, 2, 4))
    y = model(x)
    trained = named_gradients((y * x).sum().backward(), model)
    assert len(trained) == 6
    assert all(gradient.numpy().any() for gradient in trained.values())
    assert_close(replace(model, nn.LoRA, nn.LoRA.merge)(x), y, atol=1e-5)
