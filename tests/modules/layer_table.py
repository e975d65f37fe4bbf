"""One row per layer and choice of arguments. Each is spelled alike in nnkit and PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import nnkit as nn
from tests.autograd.op_table import weighted


class Row(NamedTuple):
    name: str
    make: Callable  # takes the library
    inputs: tuple  # shapes of random arrays; a list is a tuple of inputs, and "same" repeats one
    options: dict  # further arguments of forward
    compiles: bool  # kernels take time to make, so not every variant is compiled

    def arguments(self, convert, seed=0):
        """The inputs and the options, with each array passed through `convert`."""
        rng, made = np.random.default_rng(seed), []

        def make(spec):
            if isinstance(spec, list):
                return tuple(map(make, spec))
            if spec != "same":
                made.append(convert(rng.normal(0.5, 2, spec)))
            return made[-1]

        options = {k: convert(v) if type(v) is np.ndarray else v for k, v in self.options.items()}
        return [make(spec) for spec in self.inputs], options

    def tensors(self, dtype, device=None, seed=0):
        def convert(array):
            floating = array.dtype.kind == "f"
            return nn.tensor(array, dtype if floating else None, device, requires_grad=floating)

        return self.arguments(convert, seed)


def leaves(tree):
    if isinstance(tree, tuple | list):
        return [leaf for child in tree for leaf in leaves(child)]
    return [] if tree is None else [tree]


def differentiated(layer, inputs, options):
    """The outputs; then the gradients of the inputs; then those of the parameters."""
    outputs = leaves(layer(*inputs, **options))
    wrt = [*leaves(inputs), *(parameter for _, parameter in nn.walk(layer, of=nn.Parameter))]
    return [*outputs, *nn.grad(sum(map(weighted, outputs)), wrt)]


def layer(kind, *args, **kwargs):
    """`layer("Linear", 3, 4)(shape)` is a row. An argument may be another layer's `make`."""

    def make(library):
        given = [x(library) if callable(x) else x for x in args]
        return getattr(library, kind)(*given, **kwargs)

    def row(*inputs, compiles=False, **options):
        words = [*(str(x) for x in args if not callable(x)), *map(str, kwargs.values())]
        name = f"{kind}({','.join(words)}){inputs[0]}{','.join(options)}".replace(" ", "")
        return Row(name, make, inputs, options, compiles)

    row.make = make
    return row


SIGNALS, IMAGES, VOLUMES = (3, 4, 9), (2, 4, 7, 6), (2, 4, 5, 4, 6)

ACTIVATIONS = [
    *(layer(kind)(SIGNALS, compiles=True) for kind in "ReLU ReLU6 LeakyReLU ELU GELU SiLU".split()),
    *(layer(kind)(SIGNALS, compiles=True) for kind in "Tanh Sigmoid LogSigmoid Mish".split()),
    *(layer(f"Hard{kind}")(SIGNALS, compiles=True) for kind in ("tanh", "sigmoid", "swish")),
    layer("GLU", 1)(SIGNALS, compiles=True),
    layer("LeakyReLU", 0.2)(SIGNALS),
    layer("ELU", 0.5)(SIGNALS),
    layer("Hardtanh", -0.5, 2)(SIGNALS),
    layer("GELU", "tanh")(SIGNALS),
    layer("Softplus", 2, 3)(SIGNALS, compiles=True),
    layer("PReLU")(SIGNALS),
    layer("PReLU", 4, 0.1)(IMAGES, compiles=True),
    layer("Softmax", 1)(SIGNALS, compiles=True),
    layer("LogSoftmax", dim=-1)(SIGNALS, compiles=True),
]

NORMS = [
    layer("BatchNorm1d", 4)((6, 4), compiles=True),
    layer("BatchNorm1d", 4, 0.1, None)(SIGNALS),
    layer("BatchNorm1d", 4, affine=False)(SIGNALS),
    layer("BatchNorm2d", 4, momentum=0.3)(IMAGES, compiles=True),
    layer("BatchNorm2d", 4, track_running_stats=False)(IMAGES),
    layer("BatchNorm2d", 4, bias=False)((1, 4, 1, 2)),
    layer("BatchNorm3d", 4, momentum=None)(VOLUMES, compiles=True),
    layer("LayerNorm", 9)(SIGNALS, compiles=True),
    layer("LayerNorm", (7, 6), bias=False)(IMAGES),
    layer("RMSNorm", 9, 1e-6)(SIGNALS, compiles=True),
    layer("RMSNorm", (7, 6), 0.1, False)(IMAGES),
    layer("GroupNorm", 2, 4)(IMAGES, compiles=True),
    layer("GroupNorm", 1, 4, 0.1, False)((6, 4)),
    layer("GroupNorm", 4, 4, bias=False)(VOLUMES),
]

SHAPES = [
    layer("Linear", 9, 5)(SIGNALS, compiles=True),
    layer("Identity", 3, unused=True)(SIGNALS, compiles=True),
    layer("Flatten")(IMAGES, compiles=True),
    layer("Flatten", 0, 2)(IMAGES),
    layer("Unflatten", 1, (2, -1))(IMAGES, compiles=True),
    layer("Upsample", scale_factor=2)(IMAGES, compiles=True),
    layer("Upsample", size=(4, 11))(IMAGES, compiles=True),
    layer("Upsample", scale_factor=1.7, mode="nearest-exact")(VOLUMES),
    layer("Upsample", scale_factor=2.5, mode="linear")(SIGNALS),
    layer("Upsample", scale_factor=2, mode="bilinear")(IMAGES, compiles=True),
    layer("Upsample", (9, 4), mode="bilinear", align_corners=True)(IMAGES),
    layer("Upsample", (9, 4), mode="bicubic")(IMAGES),
    layer("Upsample", 7, mode="trilinear")(VOLUMES),
]

ROWS = [*ACTIVATIONS, *NORMS, *SHAPES]
