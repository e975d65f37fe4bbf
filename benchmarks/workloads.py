"""What is timed: a model, its sizes and its batches. It trains on cross-entropy with AdamW."""

from math import prod
from typing import NamedTuple

import numpy as np

from benchmarks import models

LEARNING_RATE, WEIGHT_DECAY = 1e-3, 1e-2


class Workload(NamedTuple):
    """A batch holds floats or, with `ids`, integers below that. Tokens each have a label."""

    model: str
    sizes: tuple
    batch: tuple[int, ...]
    classes: int
    ids: int | None = None
    dtype: str = "float32"

    def made_with(self, nn, F):
        return getattr(models, self.model)(nn, F, *self.sizes)

    def weights(self) -> dict[str, np.ndarray]:
        import nnkit as nn

        return self.made_with(nn, nn.functional).build(seed=0).state_dict()

    def batches(self) -> list[tuple[np.ndarray, np.ndarray]]:
        rng, count = np.random.default_rng(1), 32 if prod(self.batch) < 200_000 else 10
        if self.ids is None:
            inputs = rng.standard_normal((count, *self.batch), "float32")
        else:
            inputs = rng.integers(0, self.ids, (count, *self.batch))
        labels = prod(self.batch) if self.model in ("gpt", "llama") else self.batch[0]
        return list(zip(inputs, rng.integers(0, self.classes, (count, labels)), strict=True))


def _mlp(batch_size: int, *widths: int) -> Workload:
    return Workload("mlp", (widths,), (batch_size, widths[0]), widths[-1])


MAIN = {
    "tiny": _mlp(32, 32, 64, 64, 10),
    "mlp": _mlp(128, 784, 256, 256, 10),
    "cnn": Workload("cnn", ((1, 32, 64), 28, 10), (64, 1, 28, 28), 10),
    "gpt": Workload("gpt", (256, 128, 128, 4, 4), (16, 128), 256, ids=256),
    "lstm": Workload("recurrent", ("LSTM", 32, 128, 10), (32, 64, 32), 10),
    "nnue": Workload("nnue", (768, 256, 2), (4096, 2, 32), 2, ids=768),
}
OTHERS = {
    "resnet": Workload("resnet", ((3, 24, 48, 96), 10), (32, 3, 32, 32), 10),
    "llama": Workload("llama", (512, 256, 384, 6, 2, 1024), (4, 256), 512, ids=512),
    "gru": Workload("recurrent", ("GRU", 50, 200, 7), (24, 100, 50), 7),
    "table": Workload("table", (200_000, 64, 8, 10), (1024, 8), 10, ids=200_000),
    "wide": _mlp(256, 2048, 2048, 2048, 10),
    "odd": _mlp(45, 203, 97, 331, 7),
    "single": _mlp(1, 784, 256, 256, 10),
    "tall": _mlp(1280, 784, 256, 256, 10),
}
GPT2_SMALL = Workload("gpt", (50257, 1024, 768, 12, 12), (8, 1024), 50257, 50257, "bfloat16")
WORKLOADS = MAIN | OTHERS
