"""Ranks sentences by how close their meaning is to that of the first."""

import argparse

import numpy as np
from tokenizers import Tokenizer

import nnkit as nn
from nnkit import functional as F

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LONGEST = 256  # tokens; the model was not trained on more
SENTENCES = [
    "How do I bake bread?",
    "The train to Lyon leaves at noon.",
    "Knead the dough, let it rise, and put the loaf in a hot oven.",
    "She plays the cello in an orchestra.",
]


@nn.no_grad()
def embed(model: nn.models.Bert, ids: np.ndarray, mask: np.ndarray) -> nn.Tensor:
    """The mean of each sentence's tokens, at unit length."""
    return F.normalize((model(ids, mask) * mask[..., None]).sum(axis=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    sentences = parser.parse_args().sentences

    tokenizer = Tokenizer.from_pretrained(MODEL)
    tokenizer.enable_padding()
    tokenizer.enable_truncation(LONGEST)
    encoded = tokenizer.encode_batch(sentences)
    ids, mask = np.array([x.ids for x in encoded]), np.array([x.attention_mask for x in encoded])

    vectors = embed(nn.models.from_pretrained(MODEL), ids, mask)
    similarities = (vectors @ vectors[0]).tolist()
    for similarity, sentence in sorted(zip(similarities, sentences, strict=True), reverse=True):
        print(f"{similarity:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
