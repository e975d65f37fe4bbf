"""Trains a network on sparse features, as chess engines do, and runs it in integers.

A feature is a pixel that is lit above one of four levels. The 1,797 digits of 8 x 8 pixels are
E. Alpaydin and C. Kaynak's, as shipped with scikit-learn.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import nnkit as nn
from nnkit import functional as F

LEVELS = np.array([0, 4, 8, 12])  # a pixel runs from 0 to 16
FEATURES = 64 * len(LEVELS)
INNER, OUTER = 255, 64  # what 1.0 becomes in the first layer and in the second
# With these, neither the sum of all rows nor an activation times a weight can leave int16.
CLAMPS = {"features": {"clamp": (-0.49, 0.49)}, "head": {"clamp": (-1.98, 1.98)}}


class Network(nn.Module):
    def __init__(self, width: int = 128) -> None:
        self.features, self.head = nn.SparseLinear(FEATURES, width), nn.Linear(width, 10)

    def forward(self, pixels: nn.SparseBatch) -> nn.Tensor:
        return self.head(self.features(pixels).clip(0, 1).square())


def lit_features(images: np.ndarray) -> np.ndarray:
    """A row of indices for each image, padded with -1."""
    is_lit = (images[:, :, None] > LEVELS).reshape(len(images), FEATURES)
    return np.sort(np.where(is_lit, np.arange(FEATURES), -1))[:, -is_lit.sum(axis=1).max() :]


def integer_scores(path: Path, indices: np.ndarray) -> np.ndarray:
    """What an engine would compute from the file, with no float."""
    arrays = nn.checkpoint.read(path)
    rows = arrays["features.weight"][indices] * (indices >= 0)[..., None]
    clipped = (rows.sum(axis=1, dtype=np.int16) + arrays["features.bias"]).clip(0, INNER)
    products = clipped[:, None] * arrays["head.weight"]  # still int16
    return (products * clipped[:, None].astype(np.int32)).sum(axis=2) // INNER + arrays["head.bias"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--folder", type=Path, default=Path("runs/sparse-input"))
    options = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    pixels = nn.SparseBatch(lit_features(images), FEATURES)
    train, (test_pixels, test_labels) = nn.train.split(pixels, labels, fraction=0.25, seed=0)
    batches = nn.train.Batches(*train, batch_size=64, shuffle=True, seed=0)
    model = Network().build(seed=0)
    rate = nn.optim.schedules.cosine(1e-2, options.epochs * len(batches))
    nn.train.fit(
        model,
        nn.optim.AdamW(model, lr=rate, groups=CLAMPS),
        lambda model, x, y: F.cross_entropy(model(x), y, label_smoothing=0.1),
        batches,
        options.epochs,
        folder=options.folder,
    )

    if nn.train.world().rank == 0:
        floats, integers = (options.folder / f"{x}.safetensors" for x in ("float32", "int16"))
        model.save(floats)
        multipliers = {"features": INNER, "head.weight": OUTER, "head.bias": INNER * OUTER}
        nn.checkpoint.quantize(floats, integers, "int16", multiplier=multipliers)
        before = model(test_pixels).detach().numpy()
        after = integer_scores(integers, test_pixels.indices.numpy())
        for path, scores in {floats: before, integers: after}.items():
            accuracy, size = (scores.argmax(axis=1) == test_labels).mean(), path.stat().st_size
            print(f"{path.stem}: {accuracy:.2%} of {len(scores)} held-out images, {size:,} bytes")


if __name__ == "__main__":
    main()
