"""Trains a CNN on Fashion-MNIST, tests the best weights, and plots the curves. It resumes.

The 70,000 images are Zalando Research's (Han Xiao, Kashif Rasul and Roland Vollgraf, 2017), under
the MIT licence.
"""

import argparse
import gzip
from pathlib import Path
from urllib.request import urlopen

import numpy as np
from matplotlib.figure import Figure

import nnkit as nn
from nnkit import functional as F

URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
BATCH_SIZE = 128


def read_idx(folder: Path, name: str, url: str) -> np.ndarray:
    """From `name` or `name.gz`, which is downloaded if there is neither."""
    plain, packed = folder / name, folder / f"{name}.gz"
    if not (plain.exists() or packed.exists()):
        print(f"downloading {url}/{packed.name}")
        with urlopen(f"{url}/{packed.name}", timeout=60) as response:
            download = response.read()
        gzip.decompress(download)  # raises unless it came whole
        folder.mkdir(parents=True, exist_ok=True)
        partial = packed.with_suffix(f".part{nn.train.world().rank}")
        partial.write_bytes(download)
        partial.replace(packed)
    data = plain.read_bytes() if plain.exists() else gzip.decompress(packed.read_bytes())
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def read_set(folder: Path, prefix: str, url: str) -> tuple[np.ndarray, np.ndarray]:
    images = read_idx(folder, f"{prefix}-images-idx3-ubyte", url)
    labels = read_idx(folder, f"{prefix}-labels-idx1-ubyte", url)
    return images[:, None] / np.float32(255), labels.astype(np.int64)


def network() -> nn.Sequential:
    def block(before: int, after: int) -> nn.Sequential:
        convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2))

    head = nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, 10)
    return nn.Sequential(block(1, 32), block(32, 64), nn.Flatten(), *head)


def plot(history: list[dict], path: Path) -> None:
    def curve(axes, records: list[dict], name: str, **style) -> None:
        axes.plot([x["step"] for x in records], [x[name] for x in records], label=name, **style)
        axes.set_xlabel("step")
        axes.legend()

    epochs = [record for record in history if "epoch" in record]
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    curve(left, [record for record in history if "epoch" not in record], "loss")
    curve(left, epochs, "validation_loss", marker="o")
    curve(right, epochs, "accuracy", marker="o")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("fashion-mnist"), help="of IDX files")
    parser.add_argument("--url", default=URL, help="where missing files are downloaded from")
    parser.add_argument("--folder", type=Path, default=Path("runs/fashion-mnist"))
    parser.add_argument("--epochs", type=int, default=6)
    options = parser.parse_args()

    train, test = (read_set(options.data, prefix, options.url) for prefix in ("train", "t10k"))
    train, validation = nn.train.split(*train, fraction=0.05, seed=0)
    batches = nn.train.Batches(*train, batch_size=BATCH_SIZE, shuffle=True, seed=0)
    model, metrics = network().build(seed=0), {"accuracy": nn.train.accuracy}
    rate = nn.optim.schedules.one_cycle(3e-3, options.epochs * len(batches))
    run = nn.train.fit(
        model,
        nn.optim.AdamW(model, lr=rate, weight_decay=0.05),
        lambda model, x, y: F.cross_entropy(model(x), y),
        batches,
        options.epochs,
        nn.train.Batches(*validation, batch_size=BATCH_SIZE),
        options.folder,
        metrics=metrics,
        maximize="accuracy",
    )

    if nn.train.world().rank == 0:
        model.load(options.folder / "best.safetensors")
        batches = nn.train.Batches(*test, batch_size=BATCH_SIZE, shard=False)
        accuracy = nn.train.evaluate(model, batches, metrics)["accuracy"]
        plot(run.history, options.folder / "curves.png")
        print(f"test accuracy: {accuracy:.2%} of {batches.size} images, at epoch {run.best_epoch}")
        print(f"curves: {options.folder / 'curves.png'}")


if __name__ == "__main__":
    main()
