"""Times each kind of layer beside PyTorch eager, at sizes that no workload has."""

import argparse
import fnmatch
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
from rich.console import Console
from rich.table import Table

from benchmarks.peers import import_torch
from benchmarks.turns import in_turns, seconds
from tests.modules.layer_table import layer, leaves


class Size(NamedTuple):
    batch: int
    channels: int
    side: int  # of an image; a sequence is twice as long
    width: int


SIZES = {
    "small": Size(3, 6, 11, 24),
    "medium": Size(6, 14, 18, 88),
    "large": Size(12, 40, 38, 200),
    "x10": Size(120, 40, 38, 200),
}
WAYS = "eager", "compiled", "inference, eager", "inference, compiled"
WORDS = 5000


def layers_of(size: Size) -> dict[str, tuple]:
    """What makes each layer, given the library, and the shapes of its inputs."""
    n, c, side, width = size
    signals, images = (n, c, side * side), (n, c, side, side)
    volumes, rows, tokens = (n, c, *[side // 3] * 3), (n, width), (n, 2 * side, width)
    ids = np.random.default_rng(0).integers(0, WORDS, tokens[:2])
    attention = layer("MultiheadAttention", width, 4, batch_first=True)
    encoder, decoder = (
        layer(f"Transformer{kind}Layer", width, 4, 3 * width, batch_first=True)
        for kind in ("Encoder", "Decoder")
    )
    return {
        "Linear": (layer("Linear", width, 3 * width), tokens),
        "Embedding": (layer("Embedding", WORDS, width), ids),
        "EmbeddingBag": (layer("EmbeddingBag", WORDS, width), ids),
        "Conv1d": (layer("Conv1d", c, 2 * c, 5, padding=2), signals),
        "Conv2d": (layer("Conv2d", c, 2 * c, 3, padding=1), images),
        "Conv2d 1x1": (layer("Conv2d", c, 3 * c, 1), images),
        "Conv2d strided": (layer("Conv2d", c, 2 * c, 5, 2, 2), images),
        "Conv2d grouped": (layer("Conv2d", c, c, 3, dilation=2, groups=2), images),
        "Conv2d depthwise": (layer("Conv2d", c, c, 5, padding=2, groups=c), images),
        "Conv2d reflecting": (layer("Conv2d", c, c, 3, padding=1, padding_mode="reflect"), images),
        "Conv3d": (layer("Conv3d", c, c, 3, padding=1), volumes),
        "ConvTranspose1d": (layer("ConvTranspose1d", c, c, 6, 3), signals),
        "ConvTranspose2d": (layer("ConvTranspose2d", c, c // 2, 4, 2, 1), images),
        "MaxPool1d": (layer("MaxPool1d", 4), signals),
        "MaxPool2d": (layer("MaxPool2d", 2), images),
        "MaxPool2d overlapping": (layer("MaxPool2d", 3, 2, 1), images),
        "AvgPool2d": (layer("AvgPool2d", 2), images),
        "AvgPool2d overlapping": (layer("AvgPool2d", 3, 1, 1), images),
        "AdaptiveAvgPool2d": (layer("AdaptiveAvgPool2d", 1), images),
        "AdaptiveAvgPool2d uneven": (layer("AdaptiveAvgPool2d", 7), images),
        "Upsample nearest": (layer("Upsample", scale_factor=2), images),
        "Upsample bilinear": (layer("Upsample", scale_factor=2, mode="bilinear"), images),
        "BatchNorm1d": (layer("BatchNorm1d", width), (n * side, width)),
        "BatchNorm2d": (layer("BatchNorm2d", c), images),
        "LayerNorm": (layer("LayerNorm", width), tokens),
        "RMSNorm": (layer("RMSNorm", width), tokens),
        "GroupNorm": (layer("GroupNorm", 2, c), images),
        "Dropout": (layer("Dropout", 0.3), tokens),
        "GELU": (layer("GELU"), tokens),
        "PReLU": (layer("PReLU", c), images),
        "LSTMCell": (layer("LSTMCell", width, width), rows),
        "GRUCell": (layer("GRUCell", width, width), rows),
        "RNN": (layer("RNN", width, width, batch_first=True), tokens),
        "GRU": (layer("GRU", width, width, batch_first=True), tokens),
        "LSTM": (layer("LSTM", width, width, 2, batch_first=True, bidirectional=True), tokens),
        "MultiheadAttention": (attention, tokens, tokens, tokens),
        "TransformerEncoderLayer": (encoder, tokens),
        "TransformerDecoderLayer": (decoder, tokens, tokens),
    }


def _case(name: str, size: str, nn, tensor) -> tuple:
    """The layer and its inputs."""
    kind, *shapes = layers_of(SIZES[size])[name]
    rng = np.random.default_rng(0)
    return kind.make(nn), [
        tensor(rng.standard_normal(x, "float32"), requires_grad=True) if type(x) is tuple
        else tensor(x)
        for x in shapes
    ]  # fmt: skip


def _upstream(result, tensor):
    return tensor(np.random.default_rng(1).standard_normal(tuple(result.shape), "float32"))


def time_nnkit(name: str, size: str) -> list[float]:
    import nnkit as nn

    module, inputs = _case(name, size, nn, nn.tensor)
    upstream = _upstream(leaves(module.build(seed=0)(*inputs))[0], nn.tensor)
    weights = [x for _, x in nn.walk(module, of=nn.Parameter)]

    def step(upstream, *inputs):
        wrt = [*weights, *(x for x in inputs if x.requires_grad)]
        return nn.grad(leaves(module(*inputs))[0], wrt, upstream=upstream)

    times = [seconds(lambda x=x: x(upstream, *inputs)) for x in (step, nn.compile(step))]
    with nn.no_grad():
        ways = module.eval(), nn.compile(module)
        return times + [seconds(lambda x=x: x(*inputs)) for x in ways]


def time_torch(name: str, size: str) -> list[float]:
    torch = import_torch()
    module, inputs = _case(name, size, torch.nn, torch.tensor)
    upstream = _upstream(leaves(module(*inputs))[0], torch.tensor)
    wrt = [*module.parameters(), *(x for x in inputs if x.requires_grad)]
    step = seconds(lambda: torch.autograd.grad(leaves(module(*inputs))[0], wrt, upstream))
    module.eval()
    with torch.no_grad():
        inference = seconds(lambda: module(*inputs))
    return [step, step, inference, inference]


def report(size: str, names: list[str], ours: np.ndarray, theirs: np.ndarray) -> None:
    ratios, title = ours / theirs, f"{size}: nnkit's time over PyTorch's, forward and backward"
    table = Table("layer", "PyTorch, ms", *WAYS, title=title, box=None)
    for at in np.argsort(-ratios.max(axis=1)):
        table.add_row(names[at], f"{theirs[at, 0] * 1e3:.3f}", *(f"{x:.2f}" for x in ratios[at]))
    for label, summary in {"geometric mean": geometric_mean, "worst": max}.items():
        table.add_row(label, "", *(f"{summary(x):.2f}" for x in ratios.T), style="bold")
    Console().print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="globs over the layers' names")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    known = layers_of(SIZES["small"])
    names = [x for x in known if any(fnmatch.fnmatch(x, glob) for glob in options.patterns)]
    with in_turns(time_nnkit, time_torch, options.rounds) as measure:
        for size in options.sizes:
            report(size, names, *measure([(name, size) for name in names]))


if __name__ == "__main__":
    main()
