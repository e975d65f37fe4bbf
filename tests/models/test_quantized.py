import json

import pytest

import nnkit as nn
from nnkit.checkpoint.quantized import MARK
from nnkit.cli.main import main
from nnkit.models import from_pretrained
from tests.helpers import assert_equal
from tests.models.tiny import IDS, sample, tiny
from tests.quantized import assert_near, parts, schemes

CASES = [
    ("GPT2", {}),
    ("Llama", {}),
    ("Llama", {"tie_word_embeddings": True}),
    ("Bert", {}),
    ("ResNet", {}),
]


@pytest.mark.parametrize(("name", "settings"), CASES)
@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_every_way_gives_the_same_quantized_model(name, settings, dtype, tmp_path):
    (model := tiny(name, **settings).to("bfloat16")).save_pretrained(tmp_path / "floats")
    model.to("float32").quantize(dtype).save_pretrained(tmp_path / "saved")
    loaded = from_pretrained(tmp_path / "floats", quantize=dtype)
    assert parts(loaded) == parts(from_pretrained(tmp_path / "saved")) == parts(model)
    assert parts(from_pretrained(tmp_path / "saved", quantize=dtype)) == parts(model)
    assert_equal(loaded(sample(name)), model(sample(name)))
    if name != "ResNet":  # the tool's int8 takes convolutions too
        assert not main(
            [
                "quantize",
                f"{tmp_path}/floats",
                f"{tmp_path}/tool",
                "--dtype",
                dtype,
                "--group",
                "32",
            ]
        )
        assert parts(from_pretrained(tmp_path / "tool")) == parts(model)
        assert (
            json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"] == MARK
        )

    nn.checkpoint.convert(tmp_path / "saved", tmp_path / "back", dequantize=True)
    assert parts(from_pretrained(tmp_path / "back")) == parts(model.dequantize())


def test_a_folder_keeps_its_groups_and_its_floats(tmp_path):
    model = tiny("GPT2", n_embd=80).quantize("int4", group=64, keep="*.wpe")
    model.save_pretrained(tmp_path, max_shard_size=20_000)
    assert parts(from_pretrained(tmp_path)) == parts(model)
    assert schemes(from_pretrained(tmp_path, "bfloat16")) == schemes(model)
    assert parts(from_pretrained(tmp_path, quantize="int8")) == parts(model.quantize("int8"))


@pytest.mark.parametrize(
    ("name", "options", "group", "share"),
    [
        ("Llama", {"per": "tensor"}, "row", 0),
        ("Llama", {"axis": 1}, 32, 0.01),
        ("GPT2", {"axis": -2}, 32, 0.01),  # as older folders have it
    ],
)
def test_other_int8_layouts_are_quantized_again_only_if_they_must(
    name, options, group, share, tmp_path
):
    tiny(name).save_pretrained(tmp_path)
    nn.checkpoint.quantize(tmp_path, tmp_path, **options)
    model = from_pretrained(tmp_path)
    expected = tiny(name).quantize("int8", group=group)
    if name == "GPT2":  # its tables are not transposed
        nn.visitors.quantize(
            [expected.transformer.wte, expected.transformer.wpe, expected.lm_head],
            "int8",
            group="row",
        )
    assert schemes(model) == schemes(expected)
    nn.checkpoint.convert(tmp_path, tmp_path, dequantize=True)
    for _, ours, exact in nn.walk(model, from_pretrained(tmp_path)):
        assert_near(ours, exact, share)


def test_a_new_head_is_left_to_train(tmp_path):
    tiny("Bert").save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, num_labels=3, quantize="int8")
    assert model.classifier.weight in model(IDS).sum().backward()
    assert model.embeddings.word_embeddings.weight.scheme


def test_generation_follows_the_quantized_weights():
    model = tiny("Llama")
    model.generate(IDS, 1)
    tokens = model.quantize("int4").generate(IDS, 1)
    assert_equal(tokens[:, -1], model(IDS)[:, -1].argmax(-1))
