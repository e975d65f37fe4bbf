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
    layer("Unfold", (2, 3), dilation=(2, 1), padding=1, stride=(1, 2))(IMAGES, compiles=True),
    layer("PixelShuffle", 2)((2, 8, 3, 5), compiles=True),
    layer("Upsample", scale_factor=2)(IMAGES, compiles=True),
    layer("Upsample", size=(4, 11))(IMAGES, compiles=True),
    layer("Upsample", scale_factor=1.7, mode="nearest-exact")(VOLUMES),
    layer("Upsample", scale_factor=2.5, mode="linear")(SIGNALS),
    layer("Upsample", scale_factor=2, mode="bilinear")(IMAGES, compiles=True),
    layer("Upsample", (9, 4), mode="bilinear", align_corners=True)(IMAGES),
    layer("Upsample", (9, 4), mode="bicubic")(IMAGES),
    layer("Upsample", 7, mode="trilinear")(VOLUMES),
]

CONVOLUTIONS = [
    layer("Conv1d", 4, 6, 3, 2, 1)(SIGNALS, compiles=True),
    layer("Conv1d", 4, 6, 4, padding="same", padding_mode="circular")((4, 9)),
    layer("Conv2d", 4, 6, 3, padding=1)(IMAGES, compiles=True),
    layer("Conv2d", 4, 6, (3, 2), (2, 1), (1, 2), (1, 2), 2, False)(IMAGES, compiles=True),
    layer("Conv2d", 4, 8, 3, groups=4, padding=(2, 1), padding_mode="reflect")(
        IMAGES, compiles=True
    ),
    layer("Conv2d", 4, 3, (2, 3), padding="same", padding_mode="replicate")(IMAGES),
    layer("Conv3d", 4, 2, 2, padding="valid")(VOLUMES, compiles=True),
    layer("ConvTranspose1d", 4, 6, 3, 2, 1, 1, 2)(SIGNALS, compiles=True),
    layer("ConvTranspose2d", 4, 3, 4, 2, 1)(IMAGES, compiles=True),
    layer("ConvTranspose2d", 4, 2, 3, (2, 3), bias=False, dilation=2)(IMAGES, output_size=(18, 22)),
    layer("ConvTranspose3d", 4, 2, 2, 2)(VOLUMES, compiles=True),
]

POOLS = [
    *(
        layer(f"{kind}Pool{len(shape) - 2}d", 2)(shape, compiles=True)
        for kind in ("Max", "Avg", "AdaptiveMax", "AdaptiveAvg")
        for shape in (SIGNALS, IMAGES, VOLUMES)
    ),
    layer("MaxPool2d", 3, 2, 1, ceil_mode=True)(IMAGES, compiles=True),
    layer("MaxPool1d", 2, 1, dilation=3)((4, 9)),
    layer("AvgPool2d", 3, 2, 1, True, False)(IMAGES),
    layer("AvgPool2d", (2, 3), divisor_override=5)(IMAGES),
    layer("AdaptiveAvgPool2d", (None, 1))(IMAGES),
]

STEPS, STATE = (5, 3, 4), (3, 6)
RECURRENT = [
    layer("RNNCell", 4, 6)((3, 4), STATE, compiles=True),
    layer("RNNCell", 4, 6, False, "relu")((4,), (6,)),
    layer("GRUCell", 4, 6)((3, 4), STATE, compiles=True),
    layer("LSTMCell", 4, 6)((3, 4), [STATE, STATE], compiles=True),
    layer("LSTMCell", 4, 6)((4,)),
    layer("RNN", 4, 6)(STEPS, compiles=True),
    layer("RNN", 4, 6, 2, "relu", False, True, 0.0, True)(STEPS, (4, 5, 6)),
    layer("GRU", 4, 6, batch_first=True)(STEPS, (1, 5, 6), compiles=True),
    layer("GRU", 4, 6, 3, bidirectional=True)((5, 4), (6, 6)),
    layer("LSTM", 4, 6)(STEPS, compiles=True),
    layer("LSTM", 4, 6, 2, bidirectional=True, proj_size=2)(
        STEPS, [(4, 3, 2), (4, 3, 6)], compiles=True
    ),
    layer("LSTM", 4, 6, bias=False, batch_first=True)((5, 4), [(1, 6), (1, 6)]),
]

QUERIES, KEYS, SELF = (5, 3, 8), (7, 3, 8), ((5, 3, 8), "same", "same")
LATER = np.triu(np.ones((5, 5), bool), 1)
PADDING = np.arange(7) >= np.array([[7], [4], [2]])
SCORES = np.random.default_rng(0).normal(size=(6, 5, 7))
heads = layer("MultiheadAttention", 8, 2)
encoder = layer("TransformerEncoderLayer", 8, 2, 12, 0.0)
decoder = layer("TransformerDecoderLayer", 8, 2, 12, 0.0)
ATTENTION = [
    heads(*SELF),
    heads(*SELF, attn_mask=LATER, is_causal=True, need_weights=False, compiles=True),
    heads(*SELF, attn_mask=LATER, is_causal=True, average_attn_weights=False),
    heads(QUERIES, KEYS, "same", key_padding_mask=PADDING, attn_mask=SCORES, compiles=True),
    heads(QUERIES, KEYS, KEYS, attn_mask=SCORES[0], key_padding_mask=PADDING, need_weights=False),
    heads((5, 8), (7, 8), (7, 8), key_padding_mask=SCORES[0, 0], attn_mask=SCORES[:2]),
    layer("MultiheadAttention", 8, 4, bias=False, kdim=3, vdim=5, batch_first=True)(
        (3, 5, 8), (3, 7, 3), (3, 7, 5), key_padding_mask=PADDING
    ),
    layer("MultiheadAttention", 8, 2, 0.0, True, True, True)(
        *SELF, attn_mask=LATER, is_causal=True
    ),
    layer("MultiheadAttention", 8, 2, add_bias_kv=True)(
        QUERIES, KEYS, KEYS, attn_mask=SCORES, need_weights=False
    ),
    encoder(QUERIES, src_mask=LATER, src_key_padding_mask=PADDING[:, :5], compiles=True),
    layer("TransformerEncoderLayer", 8, 2, 12, 0.0, "gelu", 0.1, True, True, False)(QUERIES),
    decoder(QUERIES, KEYS, tgt_mask=LATER, memory_key_padding_mask=PADDING, compiles=True),
    layer("TransformerDecoderLayer", 8, 2, 12, 0.0, norm_first=True)(
        QUERIES, KEYS, memory_mask=SCORES > 1, tgt_key_padding_mask=PADDING[:, :5]
    ),
    layer("TransformerEncoder", encoder.make, 2, layer("LayerNorm", 8).make)(
        QUERIES, mask=LATER, src_key_padding_mask=PADDING[:, :5], compiles=True
    ),
    layer("TransformerDecoder", decoder.make, 2)(
        QUERIES, KEYS, tgt_mask=LATER, memory_key_padding_mask=PADDING, compiles=True
    ),
]

ROWS = [*ACTIVATIONS, *NORMS, *SHAPES, *CONVOLUTIONS, *POOLS, *RECURRENT, *ATTENTION]
