"""Stateless layers and losses, written in tensor ops. Usually imported as `F`."""

from nnkit.autograd.ops.creation import one_hot
from nnkit.autograd.ops.elementary import sigmoid, tanh
from nnkit.functional.activations import (
    clipped_relu,
    elu,
    gelu,
    glu,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    log_sigmoid,
    log_softmax,
    mish,
    prelu,
    relu,
    relu6,
    silu,
    softmax,
    softplus,
    squared_clipped_relu,
)
from nnkit.functional.batch_normalization import batch_norm
from nnkit.functional.classification import cross_entropy, nll_loss
from nnkit.functional.embedding import embedding, embedding_bag
from nnkit.functional.interpolation import interpolate
from nnkit.functional.layers import (
    cosine_similarity,
    dropout,
    fake_quantize,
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
from nnkit.functional.normalization import group_norm, layer_norm, rms_norm
from nnkit.functional.rotary import rotary_embedding

__all__ = [
    "batch_norm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "clipped_relu",
    "cosine_similarity",
    "cross_entropy",
    "dropout",
    "elu",
    "embedding",
    "embedding_bag",
    "fake_quantize",
    "gelu",
    "glu",
    "group_norm",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "huber_loss",
    "interpolate",
    "kl_div",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_sigmoid",
    "log_softmax",
    "mish",
    "mse_loss",
    "nll_loss",
    "normalize",
    "one_hot",
    "pad",
    "prelu",
    "relu",
    "relu6",
    "rms_norm",
    "rmse_loss",
    "rotary_embedding",
    "sigmoid",
    "silu",
    "smooth_l1_loss",
    "softmax",
    "softplus",
    "squared_clipped_relu",
    "tanh",
]
