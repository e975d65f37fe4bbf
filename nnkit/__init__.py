"""Neural-network modules whose state is never silently wrong. Use as `import nnkit as nn`."""

from nnkit import checkpoint, errors, functional, optim, visitors
from nnkit.autograd.backward import grad
from nnkit.autograd.gradients import Gradients
from nnkit.autograd.modes import no_grad
from nnkit.autograd.ops.creation import arange, full, ones, ones_like, tensor, zeros, zeros_like
from nnkit.autograd.ops.elementwise import (
    abs,
    clip,
    exp,
    isfinite,
    isnan,
    log,
    maximum,
    minimum,
    sqrt,
    tanh,
    where,
)
from nnkit.autograd.ops.products import matmul
from nnkit.autograd.ops.reductions import all, any, argmax, argmin, max, mean, min, sum
from nnkit.autograd.ops.shapes import (
    broadcast_to,
    concatenate,
    expand_dims,
    flatten,
    permute,
    reshape,
    squeeze,
    stack,
    swapaxes,
    transpose,
)
from nnkit.autograd.random import RandomStream, rng, seed
from nnkit.autograd.tensor import Tensor
from nnkit.backends.cpu.threads import get_num_threads, set_num_threads
from nnkit.errors import Error
from nnkit.fields import init
from nnkit.fields.scalars import Scalar
from nnkit.fields.state import State
from nnkit.fields.tensors import Buffer, Field, Parameter
from nnkit.jit.compiled import compile
from nnkit.modules.activations import ReLU, Tanh
from nnkit.modules.containers import Sequential
from nnkit.modules.dropout import Dropout
from nnkit.modules.linear import Linear
from nnkit.modules.module import Module
from nnkit.modules.normalization import LayerNorm
from nnkit.visitors.load import LoadReport, load
from nnkit.visitors.save import save
from nnkit.visitors.visitor import Visitor
from nnkit.visitors.walk import walk

__version__ = "0.1.0"

__all__ = [
    "Buffer",
    "Dropout",
    "Error",
    "Field",
    "Gradients",
    "LayerNorm",
    "Linear",
    "LoadReport",
    "Module",
    "Parameter",
    "RandomStream",
    "ReLU",
    "Scalar",
    "Sequential",
    "State",
    "Tanh",
    "Tensor",
    "Visitor",
    "abs",
    "all",
    "any",
    "arange",
    "argmax",
    "argmin",
    "broadcast_to",
    "checkpoint",
    "clip",
    "compile",
    "concatenate",
    "errors",
    "exp",
    "expand_dims",
    "flatten",
    "full",
    "functional",
    "get_num_threads",
    "grad",
    "init",
    "isfinite",
    "isnan",
    "load",
    "log",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "no_grad",
    "ones",
    "ones_like",
    "optim",
    "permute",
    "reshape",
    "rng",
    "save",
    "seed",
    "set_num_threads",
    "sqrt",
    "squeeze",
    "stack",
    "sum",
    "swapaxes",
    "tanh",
    "tensor",
    "transpose",
    "visitors",
    "walk",
    "where",
    "zeros",
    "zeros_like",
]
