"""Stateless layers and losses, written in tensor ops. Usually imported as `F`."""

from nnkit.autograd.ops.elementwise import relu, tanh
from nnkit.functional.activations import log_softmax, softmax
from nnkit.functional.layers import dropout, layer_norm, linear
from nnkit.functional.losses import cross_entropy, mse_loss

__all__ = [
    "cross_entropy",
    "dropout",
    "layer_norm",
    "linear",
    "log_softmax",
    "mse_loss",
    "relu",
    "softmax",
    "tanh",
]
