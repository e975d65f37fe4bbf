"""Stateless layers and losses, written in tensor ops. Usually imported as `F`."""

from nnkit.autograd.ops.arithmetic import relu
from nnkit.autograd.ops.creation import one_hot
from nnkit.autograd.ops.elementary import sigmoid, tanh
from nnkit.functional.activations import (
    clipped_relu,
    elu,
    gelu,
    leaky_relu,
    log_sigmoid,
    log_softmax,
    prelu,
    silu,
    softmax,
    softplus,
    squared_clipped_relu,
)
from nnkit.functional.classification import cross_entropy, nll_loss
from nnkit.functional.layers import (
    cosine_similarity,
    dropout,
    fake_quantize,
    layer_norm,
    linear,
    normalize,
    pad,
)
from nnkit.functional.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
    rmse_loss,
    smooth_l1_loss,
)

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "clipped_relu",
    "cosine_similarity",
    "cross_entropy",
    "dropout",
    "elu",
    "fake_quantize",
    "gelu",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_sigmoid",
    "log_softmax",
    "mse_loss",
    "nll_loss",
    "normalize",
    "one_hot",
    "pad",
    "prelu",
    "relu",
    "rmse_loss",
    "sigmoid",
    "silu",
    "smooth_l1_loss",
    "softmax",
    "softplus",
    "squared_clipped_relu",
    "tanh",
]
