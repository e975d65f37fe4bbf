"""Each implemented setting, on small random models that transformers or timm wrote."""

import numpy as np
import pytest

import nnkit as nn
from nnkit.models.decoding import Sampler
from tests.pretrained.peers import assert_matches, load_strictly, timm, torch, transformers

SMALL = {
    "vocab_size": 50,
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WIDE = {"intermediate_size": 40}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 50.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
CASES = [
    ("GPT2LMHeadModel", {}),
    ("GPT2LMHeadModel", {"n_inner": 24, "activation_function": "relu", "layer_norm_epsilon": 0.1}),
    ("GPT2LMHeadModel", {"tie_word_embeddings": False, "reorder_and_upcast_attn": True}),
    ("LlamaForCausalLM", WIDE | {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 3}),
    ("LlamaForCausalLM", WIDE | {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    ("LlamaForCausalLM", WIDE | {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    ("LlamaForCausalLM", WIDE | {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    ("BertModel", WIDE | {"hidden_act": "gelu_new", "layer_norm_eps": 0.1}),
    ("BertForSequenceClassification", WIDE),
    ("BertForSequenceClassification", WIDE | {"num_labels": 1, "classifier_dropout": 0.3}),
]
IDS = torch.randint(0, 50, (2, 20), generator=torch.Generator().manual_seed(0))


def scrambled(model):
    """So that no bias is zero and no gain is one."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                tensor += (
                    torch.rand_like(tensor) if "_var" in name else torch.randn_like(tensor) / 8
                )
    return model.eval()


def small(architecture, **settings):
    torch.manual_seed(0)
    kind = getattr(transformers, architecture)
    return scrambled(kind(kind.config_class(**SMALL, **settings)))


@pytest.mark.parametrize(("architecture", "settings"), CASES)
def test_outputs_gradients_and_the_way_back(architecture, settings, tmp_path):
    theirs = small(architecture, **settings)
    theirs.save_pretrained(tmp_path / "theirs")
    ours = nn.models.from_pretrained(tmp_path / "theirs")
    inputs = {"attention_mask": (torch.arange(20) < torch.tensor([[20], [13]])).long()}
    inputs |= {"token_type_ids": IDS % 2} if "Bert" in architecture else {}
    expected = theirs(IDS, **inputs)[0]
    found = ours(IDS.numpy(), **{name: x.numpy() for name, x in inputs.items()})
    expected, found = (x[:, :13] for x in (expected, found))
    assert_matches(found, expected, 1e-5)

    expected.sin().sum().backward()
    name, table = next(theirs.named_parameters())  # of words, whose gradient crosses every layer
    gradients = nn.visitors.named_gradients(found.sin().sum().backward(), ours)
    assert_matches(gradients[name.removeprefix("bert.")], table.grad)

    ours.save_pretrained(tmp_path / "ours", max_shard_size="20KB")
    again = load_strictly(type(theirs), tmp_path / "ours")
    torch.testing.assert_close(again.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert_matches(found, again(IDS, **inputs)[0][:, :13], 1e-5)


@pytest.mark.parametrize("architecture", ["BertForMaskedLM", "BertForPreTraining"])
def test_the_encoder_of_a_pretraining_checkpoint(architecture, tmp_path):
    theirs = small(architecture, **WIDE)
    theirs.save_pretrained(tmp_path)
    ours = nn.models.from_pretrained(tmp_path)
    assert_matches(ours(IDS.numpy()), theirs.bert(IDS)[0], 1e-5)
    ours.save_pretrained(tmp_path / "ours")
    again = type(theirs).from_pretrained(tmp_path / "ours")
    torch.testing.assert_close(again.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("architecture", "settings"), [CASES[0], CASES[3], CASES[7]])
def test_transformers_refuses_a_quantized_folder(architecture, settings, tmp_path):
    theirs = small(architecture, **settings)
    theirs.save_pretrained(tmp_path)
    nn.checkpoint.quantize(tmp_path, tmp_path, "int16")
    with pytest.raises(ValueError, match="quant_method"):
        type(theirs).from_pretrained(tmp_path)
    nn.checkpoint.convert(tmp_path, tmp_path, dequantize=True)
    again = load_strictly(type(theirs), tmp_path)
    torch.testing.assert_close(again.state_dict(), theirs.state_dict(), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("architecture", "settings"), [CASES[0], CASES[3], CASES[7]])
def test_transformers_takes_a_quantized_model_only_as_floats(architecture, settings, tmp_path):
    (theirs := small(architecture, **settings)).save_pretrained(tmp_path)
    nn.models.from_pretrained(tmp_path, quantize="int4").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="quant_method"):
        type(theirs).from_pretrained(tmp_path)
    nn.checkpoint.convert(tmp_path, tmp_path, dequantize=True)
    again = load_strictly(type(theirs), tmp_path).state_dict()
    for name, values in theirs.state_dict().items():
        assert (again[name] - values).norm() <= 0.12 * values.norm()


def test_timm_refuses_a_quantized_folder(tmp_path):
    nn.models.ResNet(nn.models.ResNetConfig(channels=(4, 4, 8, 8))).build(0).save_pretrained(
        tmp_path
    )
    nn.checkpoint.quantize(tmp_path, tmp_path)
    with pytest.raises(RuntimeError, match="weight_scale"):
        timm.create_model(f"local-dir:{tmp_path}", pretrained=True)


@pytest.mark.parametrize("penalty", [0.7, 1.3])
def test_a_repetition_penalty(penalty, tmp_path):
    theirs = small("LlamaForCausalLM", **WIDE, pad_token_id=3)
    theirs.generation_config.repetition_penalty = penalty
    theirs.save_pretrained(tmp_path)
    ours, mask = nn.models.from_pretrained(tmp_path), torch.arange(20) >= torch.tensor([[0], [15]])
    expected = theirs.generate(IDS, attention_mask=mask.long(), max_new_tokens=30).tolist()
    options = {"max_new_tokens": 30, "attention_mask": mask.numpy()}
    assert ours.generate(IDS.numpy(), **options).tolist() == expected
    assert ours.generate(IDS.numpy(), **options, repetition_penalty=1).tolist() != expected
    ours.save_pretrained(tmp_path / "ours")
    assert (
        type(theirs).from_pretrained(tmp_path / "ours").generation_config.repetition_penalty
        == penalty
    )


@pytest.mark.parametrize(
    "architecture", ["resnet18", "resnet34", "resnet26", "resnet50", "resnet101", "resnet152"]
)
def test_resnets(architecture, tmp_path):
    config = nn.models.ResNetConfig(architecture=architecture, in_chans=1, channels=(4, 4, 8, 8))
    nn.models.ResNet(config).build(seed=0).save_pretrained(tmp_path)
    torch.manual_seed(0)
    theirs = scrambled(timm.create_model(f"local-dir:{tmp_path}", pretrained=True))
    ours = nn.models.from_pretrained(tmp_path).load_state_dict(theirs.state_dict())
    images = torch.randn(2, 1, 37, 40)
    assert_matches(ours(images.numpy()), theirs(images))


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (1000, 0.9), (50, 0.6), (1000, 0.01)])
def test_sampling_draws_from_the_same_distribution(top_k, top_p):
    logits = torch.randn(1, 1000, generator=torch.Generator().manual_seed(0)) * 2
    tokens, weights = Sampler(0.7, top_k, top_p, 0).candidates(logits[0].numpy())
    logits = transformers.TopKLogitsWarper(top_k)(None, logits / 0.7)
    logits = transformers.TopPLogitsWarper(top_p)(None, logits)
    found = np.bincount(tokens, weights / weights.sum(), minlength=1000)
    np.testing.assert_allclose(found, logits[0].softmax(0), rtol=1e-4)
