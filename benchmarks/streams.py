"""Streams of NumPy batches whose shapes change from one to the next. Each is seeded."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from benchmarks.workloads import Workload

IGNORED = -100  # the label that cross-entropy leaves out, in both libraries
WARM_UP_LENGTHS = 128, 7, 112, 5, 120, 108, 6, 124, 4, 116
_SIGNAL = 8.0  # marks the label in the input: on noise, even unlike models have like losses


def _padding(rng: Generator, rows: int, shortest: int, longest: int) -> np.ndarray:
    """True past the end of each row. Rows are of like length, as in a length-bucketed batch."""
    lengths = rng.integers(max(shortest, longest * 3 // 4), longest + 1, rows)
    lengths[0] = longest
    return np.arange(longest) >= lengths[:, None]


def _text(rng: Generator, workload: Workload) -> tuple:
    rows, limit = workload.batch
    padding = _padding(rng, rows, 10, rng.integers(10, limit + 1))
    ids = np.where(padding, 0, rng.integers(1, workload.ids, padding.shape))
    return ids, np.where(padding, IGNORED, ids % workload.classes).ravel()


def _graphs(rng: Generator, workload: Workload) -> tuple:
    """Graphs merged into one. A node has a loop, and two random edges that run both ways."""
    count, limit, features = workload.batch
    sizes = rng.integers(10, limit + 1, count)
    graph_ids, nodes = np.repeat(np.arange(count), sizes), np.arange(sizes.sum())
    ends, starts = sizes.cumsum()[graph_ids], np.tile(nodes, 2)
    others = rng.integers(ends - sizes[graph_ids], ends, (2, nodes.size)).ravel()
    edges = np.concatenate([nodes, starts, others]), np.concatenate([nodes, others, starts])
    x = rng.standard_normal((nodes.size, features), "float32")
    labels = rng.integers(0, workload.classes, count)
    x[nodes, labels[graph_ids]] += _SIGNAL
    return (x, *edges, graph_ids, sizes.astype("float32")), labels


def _speech(rng: Generator, workload: Workload) -> tuple:
    """Spectrograms, with a label for every fourth frame."""
    rows, bands, limit = workload.batch
    padding = _padding(rng, rows, 100, rng.integers(100, limit + 1))
    x = rng.standard_normal((rows, bands, padding.shape[1]), "float32")
    labels = rng.integers(0, workload.classes, padding.shape)
    x += _SIGNAL * (labels[:, None] == np.arange(bands)[:, None])
    return x * ~padding[:, None], np.where(padding, IGNORED, labels)[:, ::4].ravel()


def _labelled(rng: Generator, shape: tuple, classes: int) -> tuple:
    return rng.standard_normal(shape, "float32"), rng.integers(0, classes, shape[0])


def _images(rng: Generator, workload: Workload) -> tuple:
    rows, channels, *limits = workload.batch
    sides = rng.integers(32, limits, endpoint=True)
    return _labelled(rng, (rows, channels, *sides), workload.classes)


class Stream(NamedTuple):
    """The workload's `batch` holds the largest sizes that `draw` may pick."""

    workload: Workload
    draw: Callable[[Generator, Workload], tuple]

    def batches(self, count: int) -> list[tuple]:
        rng = np.random.default_rng(1)
        return [self.draw(rng, self.workload) for _ in range(count)]


TRAINING = {
    "text": Stream(Workload("tagger", (1000, 100, 128, 4, 4, 17), (16, 100), 17, ids=1000), _text),
    "graphs": Stream(Workload("gat", (32, 128, 4, 3, 10), (32, 60, 32), 10), _graphs),
    "speech": Stream(Workload("acoustic", (80, 128, 40), (16, 80, 400), 40), _speech),
    "images": Stream(Workload("pooled_cnn", ((3, 16, 32, 64), 10), (32, 3, 96, 96), 10), _images),
}


def requests(count: int) -> list[tuple]:
    """Token ids and their masks: ten to warm up with, then up to 100 whose lengths are all new."""
    rng, found = np.random.default_rng(1), []
    for length in [*WARM_UP_LENGTHS, *rng.permutation(np.arange(8, 108))[:count]]:
        mask = ~_padding(rng, rng.choice([1, 1, 2, 3, 4, 6, 8]), 1, length)
        found.append((rng.integers(1000, 30000, mask.shape) * mask, mask.astype("int64")))
    return found


def distinct_images(count: int) -> Iterator[tuple]:
    """Up to 5,041 batches for the model of "images", each of a new shape. The largest is first."""
    rng = np.random.default_rng(1)
    *others, largest = product(range(48, 119), repeat=2)
    for sides in [largest, *rng.permutation(others)][:count]:
        yield _labelled(rng, (4, 3, *sides), TRAINING["images"].workload.classes)
