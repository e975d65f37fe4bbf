"""Neural-network modules whose state is never silently wrong. Use as `import nnkit as nn`."""

from importlib import import_module
from typing import TYPE_CHECKING

from nnkit import checkpoint, errors, functional, launcher, optim, visitors
from nnkit.autograd.anomaly import detect_anomaly
from nnkit.autograd.backward import grad, jacobian
from nnkit.autograd.custom import custom_op, gradcheck
from nnkit.autograd.dlpack import from_dlpack
from nnkit.autograd.gradients import Gradients
from nnkit.autograd.modes import no_grad
from nnkit.autograd.ops.arithmetic import (
    abs,
    add,
    ceil,
    clip,
    divide,
    floor,
    floor_divide,
    maximum,
    minimum,
    multiply,
    negative,
    power,
    reciprocal,
    remainder,
    round,
    sign,
    square,
    subtract,
    trunc,
)
from nnkit.autograd.ops.creation import (
    arange,
    full,
    full_like,
    linspace,
    one_hot,
    ones,
    ones_like,
    tensor,
    zeros,
    zeros_like,
)
from nnkit.autograd.ops.einsum import einsum
from nnkit.autograd.ops.elementary import (
    arccos,
    arccosh,
    arcsin,
    arcsinh,
    arctan,
    arctan2,
    arctanh,
    cos,
    cosh,
    erf,
    exp,
    expm1,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    nan_to_num,
    rsqrt,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
)
from nnkit.autograd.ops.gathering import scatter_add, take_along_axis
from nnkit.autograd.ops.joining import chunks, concatenate, pad, roll, split, stack
from nnkit.autograd.ops.logic import (
    equal,
    greater,
    greater_equal,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    not_equal,
    where,
)
from nnkit.autograd.ops.ordering import argsort, cumsum, sort, topk
from nnkit.autograd.ops.products import matmul
from nnkit.autograd.ops.reductions import (
    all,
    any,
    argmax,
    argmin,
    logsumexp,
    max,
    mean,
    min,
    norm,
    prod,
    std,
    sum,
    var,
)
from nnkit.autograd.ops.repeating import eye, repeat, tile, tril, triu
from nnkit.autograd.ops.shapes import (
    broadcast_to,
    expand_dims,
    flatten,
    flip,
    moveaxis,
    permute,
    reshape,
    squeeze,
    swapaxes,
    transpose,
)
from nnkit.autograd.recompute import recompute
from nnkit.autograd.sparse import SparseBatch
from nnkit.autograd.streams import RandomStream, rng, seed
from nnkit.autograd.tensor import Tensor
from nnkit.backends.cpu.threads import get_num_threads, set_num_threads
from nnkit.errors import Error
from nnkit.fields import init
from nnkit.fields.scalars import Scalar
from nnkit.fields.state import State
from nnkit.fields.tensors import Buffer, Field, Parameter
from nnkit.functional import random
from nnkit.jit.compiled import compile
from nnkit.modules.activations import (
    ELU,
    GELU,
    GLU,
    Hardsigmoid,
    Hardswish,
    Hardtanh,
    LeakyReLU,
    LogSigmoid,
    LogSoftmax,
    Mish,
    PReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from nnkit.modules.attention import MultiheadAttention
from nnkit.modules.batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d
from nnkit.modules.cells import GRUCell, Kind, LSTMCell, RNNCell
from nnkit.modules.containers import Parallel, Residual, Sequential
from nnkit.modules.convolution import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from nnkit.modules.dropout import Dropout, Dropout2d
from nnkit.modules.embedding import Embedding, EmbeddingBag
from nnkit.modules.kv_cache import KVCache
from nnkit.modules.linear import Linear, SparseLinear
from nnkit.modules.lora import LoRA
from nnkit.modules.module import Module
from nnkit.modules.normalization import GroupNorm, LayerNorm, RMSNorm
from nnkit.modules.pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AdaptiveMaxPool3d,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
)
from nnkit.modules.recurrent import GRU, LSTM, RNN
from nnkit.modules.rotary import RotaryEmbedding
from nnkit.modules.shapes import Flatten, Identity, Unflatten, Upsample
from nnkit.modules.transformer import TransformerDecoderLayer, TransformerEncoderLayer
from nnkit.modules.transformer_stacks import TransformerDecoder, TransformerEncoder
from nnkit.visitors.ema import EMA
from nnkit.visitors.load import LoadReport, load
from nnkit.visitors.save import save
from nnkit.visitors.visitor import Visitor
from nnkit.visitors.walk import walk

if TYPE_CHECKING:
    from nnkit import train
else:

    def __getattr__(name):
        if name != "train":  # it is imported at first need
            raise AttributeError(f"module 'nnkit' has no attribute {name!r}")
        return import_module("nnkit.train")


launcher.end_job_on_errors()

__version__ = "0.1.0"

__all__ = [
    "ELU",
    "EMA",
    "GELU",
    "GLU",
    "GRU",
    "LSTM",
    "RNN",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Buffer",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Dropout",
    "Dropout2d",
    "Embedding",
    "EmbeddingBag",
    "Error",
    "Field",
    "Flatten",
    "GRUCell",
    "Gradients",
    "GroupNorm",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "Identity",
    "KVCache",
    "Kind",
    "LSTMCell",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LoRA",
    "LoadReport",
    "LogSigmoid",
    "LogSoftmax",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Mish",
    "Module",
    "MultiheadAttention",
    "PReLU",
    "Parallel",
    "Parameter",
    "RMSNorm",
    "RNNCell",
    "RandomStream",
    "ReLU",
    "ReLU6",
    "Residual",
    "RotaryEmbedding",
    "Scalar",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "SparseBatch",
    "SparseLinear",
    "State",
    "Tanh",
    "Tensor",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "Unflatten",
    "Upsample",
    "Visitor",
    "abs",
    "add",
    "all",
    "any",
    "arange",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "argmax",
    "argmin",
    "argsort",
    "broadcast_to",
    "ceil",
    "checkpoint",
    "chunks",
    "clip",
    "compile",
    "concatenate",
    "cos",
    "cosh",
    "cumsum",
    "custom_op",
    "detect_anomaly",
    "divide",
    "einsum",
    "equal",
    "erf",
    "errors",
    "exp",
    "expand_dims",
    "expm1",
    "eye",
    "flatten",
    "flip",
    "floor",
    "floor_divide",
    "from_dlpack",
    "full",
    "full_like",
    "functional",
    "get_num_threads",
    "grad",
    "gradcheck",
    "greater",
    "greater_equal",
    "init",
    "isfinite",
    "isinf",
    "isnan",
    "jacobian",
    "less",
    "less_equal",
    "linspace",
    "load",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logsumexp",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "moveaxis",
    "multiply",
    "nan_to_num",
    "negative",
    "no_grad",
    "norm",
    "not_equal",
    "one_hot",
    "ones",
    "ones_like",
    "optim",
    "pad",
    "permute",
    "power",
    "prod",
    "random",
    "reciprocal",
    "recompute",
    "remainder",
    "repeat",
    "reshape",
    "rng",
    "roll",
    "round",
    "rsqrt",
    "save",
    "scatter_add",
    "seed",
    "set_num_threads",
    "sign",
    "sin",
    "sinh",
    "sort",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "subtract",
    "sum",
    "swapaxes",
    "take_along_axis",
    "tan",
    "tanh",
    "tensor",
    "tile",
    "topk",
    "train",
    "transpose",
    "tril",
    "triu",
    "trunc",
    "var",
    "visitors",
    "walk",
    "where",
    "zeros",
    "zeros_like",
]
