"""Trains a small GPT on the characters of a text, and then writes a sample.

Kill it and run it again, and it goes on from its last checkpoint. The default text is Python's own
reference documentation, by the Python Software Foundation.
"""

import argparse
import io
from pathlib import Path
from pydoc_data.topics import topics

import charset_normalizer
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import nnkit as nn
from nnkit import functional as F
from nnkit.optim import schedules

BATCH_SIZE, HEADS = 16, 4


class GPT(nn.Module):
    def __init__(self, vocabulary: int, context: int, width: int, depth: int) -> None:
        self.tokens = nn.Parameter((vocabulary, width), nn.init.Normal(std=0.02))
        self.places = nn.Parameter((context, width), nn.init.Normal(std=0.02))
        self.blocks = [
            nn.TransformerEncoderLayer(
                width, HEADS, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(depth)
        ]
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.tokens

    def forward(self, ids: nn.Tensor) -> nn.Tensor:
        x = F.embedding(ids, self.tokens) + self.places
        for block in self.blocks:
            x = block(x, is_causal=True)
        return self.head(self.norm(x))


def next_character_loss(model: GPT, windows: np.ndarray) -> nn.Tensor:
    scores = model(windows[:, :-1])
    return F.cross_entropy(scores.reshape(-1, scores.shape[-1]), windows[:, 1:].reshape(-1))


@nn.no_grad()
def sample(model: GPT, window: np.ndarray, length: int, temperature: float = 0.7) -> list[int]:
    draw = nn.compile(lambda ids: nn.random.categorical(model(ids[None])[0, -1] / temperature))
    ids = window.tolist()
    for _ in range(length):
        ids.append(draw(np.array(ids[-len(window) :])).item())
    return ids[len(window) :]


def read_text(path: Path | None) -> str:
    if path is None:
        return "\n".join(dict.fromkeys(topics.values()))
    text = charset_normalizer.from_path(path).best()
    if text is None:
        raise SystemExit(f"{path} is not a text file")
    return io.StringIO(str(text), newline=None).read()  # any line ending becomes "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="?", help="a text file")
    parser.add_argument("--folder", type=Path, default=Path("runs/char-gpt"))
    sizes = {"epochs": 8, "context": 128, "width": 128, "depth": 4, "sample": 500}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    text, context = read_text(options.text), options.context
    if len(text) < 20 * (context + 1):
        parser.error(f"expected at least {20 * (context + 1)} characters, got {len(text)}")
    alphabet, ids = np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True)
    train, held_out = (
        sliding_window_view(part, context + 1)[::context]
        for part in np.split(ids, [len(ids) - len(ids) // 20])
    )
    batches = nn.train.Batches(train, batch_size=BATCH_SIZE, shuffle=True, seed=0)

    nn.seed(0)
    model = GPT(len(alphabet), context, options.width, options.depth).build()
    steps = options.epochs * len(batches)
    rate = schedules.warmup(steps // 20 + 1, then=schedules.cosine(4e-3, steps, end=2e-4))
    run = nn.train.fit(
        model,
        nn.optim.AdamW(model, lr=rate, betas=(0.9, 0.99), weight_decay=0.1, clip_norm=1.0),
        next_character_loss,
        batches,
        options.epochs,
        nn.train.Batches(held_out, batch_size=BATCH_SIZE),
        options.folder,
        ema=0.98,
        save_every=100,
    )

    if nn.train.world().rank == 0:
        print(
            f"held-out loss: {run.best / np.log(2):.3f} bits a character, at epoch {run.best_epoch}"
        )
        best = model.load(options.folder / "best.safetensors").eval()
        written = map(chr, alphabet[sample(best, train[0, :-1], options.sample)])
        print("".join(x if x.isprintable() or x in "\n\t" else " " for x in written))


if __name__ == "__main__":
    main()
