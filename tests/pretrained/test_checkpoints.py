"""Four real checkpoints give what their own libraries give, and save what those load."""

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
