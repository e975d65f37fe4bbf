"""Trains a classifier on handwritten digits, saves it, loads it again, and serves it in bfloat16.

The 1,797 images of 8 x 8 pixels are E. Alpaydin and C. Kaynak's, as shipped with scikit-learn.
"""

import argparse
from pathlib import Path

import numpy as np
from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import nnkit as nn
from nnkit import functional as F

BATCH_SIZE = 64


def classifier(width: int = 256) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(64, width),
        nn.LayerNorm(width),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, 10),
    )


def train(model: nn.Sequential, images: np.ndarray, labels: np.ndarray, epochs: int) -> None:
    steps = epochs * (len(images) // BATCH_SIZE)
    optimizer = nn.optim.AdamW(model, lr=lambda step: 3e-3 * (1 - step / steps))

    @nn.compile
    def step(x: np.ndarray, y: np.ndarray) -> None:
        loss = F.cross_entropy(model(x), y, label_smoothing=0.1)
        optimizer.step(loss.backward())

    rng = np.random.default_rng(0)
    for _ in track(range(epochs), description="Training"):
        order = rng.permutation(len(images))
        for end in range(BATCH_SIZE, len(order) + 1, BATCH_SIZE):
            chosen = order[end - BATCH_SIZE : end]
            step(images[chosen], labels[chosen])


@nn.no_grad()
def report(model: nn.Sequential, path: Path, images: np.ndarray, labels: np.ndarray) -> None:
    accuracy = (model.eval()(images).argmax(axis=1) == labels).mean()
    dtype, size = model[0].weight.dtype, path.stat().st_size
    print(f"{dtype}: {accuracy:.2%} of {len(labels)} held-out images, {size:,} bytes in {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--folder", type=Path, default=Path(), help="where the two files go")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    full, small = (options.folder / f"digits-{bits}.safetensors" for bits in (32, 16))

    images, labels = load_digits(return_X_y=True)
    train_images, test_images, train_labels, test_labels = train_test_split(
        images / 16, labels, test_size=0.25, random_state=0, stratify=labels
    )

    model = classifier().build(seed=0)
    train(model, train_images, train_labels, options.epochs)
    model.save(full)

    served = classifier().load(full)
    report(served, full, test_images, test_labels)
    served.to("bfloat16").save(small)
    report(served, small, test_images, test_labels)


if __name__ == "__main__":
    main()
