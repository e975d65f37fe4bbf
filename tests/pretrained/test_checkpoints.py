"""Real checkpoints give what their own libraries give, and save what those load."""

import json

import numpy as np
import pytest

import nnkit as nn
from tests.pretrained.peers import assert_matches, load_strictly, timm, torch, transformers

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM, RESNET = "sentence-transformers/all-MiniLM-L6-v2", "timm/resnet18.a1_in1k"
TEXTS = ["The history of the printing press begins, as most such stories do, with", "Rain is"]


@pytest.fixture(autouse=True)
def _without_gradients():
    with nn.no_grad(), torch.no_grad():
        yield


def tokens(name, side="right"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    return batch["input_ids"], batch["attention_mask"]


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_language_models(name, tmp_path):
    ours = nn.models.from_pretrained(name, "float32")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    ids, mask = tokens(name, "left")
    expected = theirs(ids[:1]).logits
    assert_matches(ours(ids[:1].numpy()), expected)
    assert_matches(nn.compile(ours)(ids[:1].numpy()), expected)

    for rows in (1, 2):
        text = theirs.generate(
            ids[:rows], attention_mask=mask[:rows], max_new_tokens=40, do_sample=False
        )
        found = ours.generate(ids[:rows].numpy(), 40, attention_mask=mask[:rows].numpy())
        assert found.tolist() == text.tolist()

    ours.save_pretrained(tmp_path)
    again = load_strictly(transformers.AutoModelForCausalLM, tmp_path)
    torch.testing.assert_close(again.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert_matches(ours(ids[:1].numpy()), again(ids[:1]).logits)


def test_sixteen_bits_stay_so_and_err_no_more_than_in_transformers():
    ours, ids = nn.models.from_pretrained(SMOL), tokens(SMOL)[0][:1]
    assert {field.dtype.name for _, field in nn.walk(ours, of=nn.Parameter)} == {"bfloat16"}
    exact, theirs = (
        transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype)(ids).logits.float()
        for dtype in ("float32", "bfloat16")
    )
    error = np.abs(ours(ids.numpy()).to("float32").numpy() - exact.numpy()).mean()
    assert error <= 1.5 * (theirs - exact).abs().mean()


def test_bert(mode, tmp_path):
    ours, theirs = nn.models.from_pretrained(MINILM), transformers.AutoModel.from_pretrained(MINILM)
    ids, mask = tokens(MINILM)
    assert_matches(mode(ours)(ids.numpy(), mask.numpy()), theirs(ids, mask).last_hidden_state)
    assert_matches(ours(ids.numpy()), theirs(ids).last_hidden_state)
    ours.save_pretrained(tmp_path)
    load_strictly(transformers.AutoModel, tmp_path)
    assert torch.equal(tokens(tmp_path)[0], ids)
    modules = json.loads((tmp_path / "modules.json").read_text())
    assert [module["path"] for module in modules] == ["", "1_Pooling", "2_Normalize"]
    assert json.loads((tmp_path / "1_Pooling/config.json").read_text())["pooling_mode_mean_tokens"]


def test_the_masked_language_head_is_carried_along(tmp_path):
    name, kind = "google-bert/bert-base-uncased", transformers.AutoModelForMaskedLM
    nn.models.from_pretrained(name).save_pretrained(tmp_path)
    ids = tokens(tmp_path)[0]
    assert torch.equal(*(kind.from_pretrained(x)(ids).logits for x in (name, tmp_path)))


def test_a_tokenizer_that_is_saved_afterwards_counts(tmp_path):
    nn.models.from_pretrained(SMOL).save_pretrained(tmp_path)
    carried, own = map(transformers.AutoTokenizer.from_pretrained, (tmp_path, SMOL))
    assert carried.special_tokens_map == own.special_tokens_map
    assert carried.chat_template == own.chat_template
    own.pad_token = "<|endoftext|>"
    own.save_pretrained(tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).pad_token == "<|endoftext|>"


def test_bert_with_a_new_head(tmp_path):
    ours, (ids, mask) = nn.models.from_pretrained(MINILM, num_labels=3), tokens(MINILM)
    ours.save_pretrained(tmp_path)
    theirs = load_strictly(transformers.AutoModelForSequenceClassification, tmp_path)
    assert_matches(ours(ids.numpy(), mask.numpy()), theirs(ids, mask).logits)


def test_resnet(mode, tmp_path):
    images = np.random.default_rng(0).standard_normal((2, 3, 224, 224), np.float32)
    theirs = timm.create_model(f"hf-hub:{RESNET}", pretrained=True).eval()
    assert_matches(mode(nn.models.from_pretrained(RESNET))(images), theirs(torch.tensor(images)))

    ours = nn.models.from_pretrained(RESNET, num_labels=5)
    ours.save_pretrained(tmp_path)
    theirs = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    assert theirs.state_dict().keys() == ours.state_dict().keys()
    assert_matches(ours(images), theirs(torch.tensor(images)))
