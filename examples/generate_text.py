"""Continues a text with a pretrained language model, and prints each token as it comes."""

import argparse

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import nnkit as nn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=60)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--top-p", type=float, default=0.9)
    options = parser.parse_args()

    model = nn.models.from_pretrained(options.model)
    tokenizer = Tokenizer.from_pretrained(options.model)

    ids = tokenizer.encode(options.prompt).ids
    pieces = DecodeStream(ids, skip_special_tokens=True)  # one character may take several tokens
    print(options.prompt, end="", flush=True)
    for (token,) in model.stream([ids], options.tokens, options.temperature, top_p=options.top_p):
        print(pieces.step(tokenizer, int(token)) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
