"""The models that are timed, as plain data that every framework starts from."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

LEARNING_RATE, WEIGHT_DECAY = 1e-3, 1e-2


class Workload(NamedTuple):
    """A ReLU network, trained on cross-entropy with AdamW in float32."""

    widths: tuple[int, ...]
    batch_size: int

    def weights(self) -> dict[str, np.ndarray]:
        """Under the names that a `Sequential` of linear layers and activations gives them."""
        rng, weights = np.random.default_rng(0), {}
        for layer, (fan_in, fan_out) in enumerate(pairwise(self.widths)):
            for name, shape in (("weight", (fan_out, fan_in)), ("bias", (fan_out,))):
                values = rng.uniform(-1, 1, shape) / np.sqrt(fan_in)
                weights[f"{2 * layer}.{name}"] = values.astype("float32")
        return weights

    def batches(self, count: int = 32) -> list[tuple[np.ndarray, np.ndarray]]:
        rng = np.random.default_rng(1)
        inputs = rng.standard_normal((count, self.batch_size, self.widths[0]), "float32")
        labels = rng.integers(0, self.widths[-1], (count, self.batch_size))
        return list(zip(inputs, labels, strict=True))

    def layers(self, library) -> list:
        """`library` is `nnkit` or `torch.nn`."""
        pairs = [(library.Linear(*sizes), library.ReLU()) for sizes in pairwise(self.widths)]
        return [layer for pair in pairs for layer in pair][:-1]


WORKLOADS = {
    "tiny": Workload((32, 64, 64, 10), 32),
    "mlp": Workload((784, 256, 256, 10), 128),
    "odd": Workload((203, 97, 331, 7), 45),
    "single": Workload((784, 256, 256, 10), 1),
    "tall": Workload((784, 256, 256, 10), 1280),
    "wide": Workload((2048, 2048, 2048, 10), 256),
}
