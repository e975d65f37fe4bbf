"""Stateless layers and losses, written in tensor ops. Usually imported as `F`."""

from functools import partial
from typing import TYPE_CHECKING

from nnkit.errors import hints, spellings
from nnkit.functional import random as random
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
from nnkit.functional.attention import scaled_dot_product_attention
from nnkit.functional.classification import cross_entropy, nll_loss
from nnkit.functional.convolution import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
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
from nnkit.functional.normalization import batch_norm, group_norm, layer_norm, rms_norm
from nnkit.functional.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from nnkit.functional.resampling import grid_sample, pixel_shuffle, unfold
from nnkit.functional.rotary import rotary_embedding
from nnkit.ops.creation import one_hot
from nnkit.ops.elementary import sigmoid, tanh

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "clipped_relu",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cosine_similarity",
    "cross_entropy",
    "dropout",
    "elu",
    "embedding",
    "embedding_bag",
    "fake_quantize",
    "gelu",
    "glu",
    "grid_sample",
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
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "mish",
    "mse_loss",
    "nll_loss",
    "normalize",
    "one_hot",
    "pad",
    "pixel_shuffle",
    "prelu",
    "relu",
    "relu6",
    "rms_norm",
    "rmse_loss",
    "rotary_embedding",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "smooth_l1_loss",
    "softmax",
    "softplus",
    "squared_clipped_relu",
    "tanh",
    "unfold",
]


if not TYPE_CHECKING:
    __getattr__ = partial(hints.refuse_name, __name__, spellings.FUNCTIONAL)
