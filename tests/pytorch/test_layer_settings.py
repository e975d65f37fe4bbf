"""Seeded random settings of the layers that have many, and the reset rules, against PyTorch."""

import random

import numpy as np
import pytest

import nnkit as nn
from nnkit import functional as F
from tests.helpers import assert_close
from tests.modules.layer_table import differentiated, layer
from tests.pytorch.test_layers import as_torch, assert_all_close, compare, expected_of, twins

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's hints on speed


def some(rng, count, *choices):
    return tuple(rng.choices(choices, k=count))


def resizing(rng):
    mode, rank = rng.choice(
        [("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)]
        + [(mode, rng.randint(1, 3)) for mode in ("nearest", "nearest-exact")]
    )
    options = {} if "nearest" in mode else {"align_corners": rng.choice([None, False, True])}
    if rng.random() < 0.5:
        options["size"] = some(rng, rank, *range(1, 14))
    else:
        # Where these round to 1 or 2 times the size, PyTorch's "nearest" kernels disagree.
        barely = () if mode == "nearest" else (1.05, 2.1)
        options["scale_factor"] = some(rng, rank, 0.5, 0.7, 1, 1.5, 1.7, 2, 2.6, 3, *barely)
        options["recompute_scale_factor"] = rng.choice([None, True])
    return layer("Upsample", mode=mode, **options)((2, 2, *some(rng, rank, *range(2, 9))))


def convolution(rng):
    rank, groups = rng.randint(1, 3), rng.choice([1, 1, 2, 3])
    channels = groups * rng.randint(1, 3), groups * rng.randint(1, 3)
    options = {"groups": groups, "bias": rng.random() < 0.7, "dilation": some(rng, rank, 1, 1, 2)}
    options |= {"stride": some(rng, rank, 1, 2, 3), "padding": some(rng, rank, 0, 1, 2)}
    kind = rng.choice(["Conv", "Conv", "ConvTranspose"])
    if kind == "ConvTranspose":
        options["output_padding"] = tuple(map(rng.randrange, options["stride"]))
    else:
        options["padding_mode"] = rng.choice(["zeros", "zeros", "reflect", "replicate", "circular"])
        if rng.random() < 0.3:
            options |= {"stride": 1, "padding": rng.choice(["same", "valid"])}
    make = layer(f"{kind}{rank}d", *channels, some(rng, rank, 1, 2, 3, 4), **options)
    return make((*rng.choice([(), (1,), (2,)]), channels[0], *some(rng, rank, 7, 8, 9)))


def pooling(rng):
    rank, kind = rng.randint(1, 3), rng.choice(["Max", "Avg", "AdaptiveMax", "AdaptiveAvg"])
    shape = (*rng.choice([(), (2,)]), 3, *some(rng, rank, 7, 8, 9, 10))
    if "Adaptive" in kind:
        sizes = some(rng, rank, 1, 2, 3, 4, 5, 11, *[None] * (rank > 1))
        return layer(f"{kind}Pool{rank}d", sizes)(shape)
    kernel = some(rng, rank, 1, 2, 3, 4)
    options = {
        "stride": rng.choice([None, some(rng, rank, 1, 2, 3, 5)]),
        "padding": tuple(rng.randint(0, size // 2) for size in kernel),
        "ceil_mode": rng.random() < 0.5,
    }
    if kind == "Max":
        options["dilation"] = some(rng, rank, 1, 2)
    else:
        options["count_include_pad"] = rng.random() < 0.5
        options |= {"divisor_override": 3} if rank > 1 and rng.random() < 0.2 else {}
    return layer(f"{kind}Pool{rank}d", kernel, **options)(shape)


def recurrent(rng):
    kind, layers = rng.choice(["RNN", "GRU", "LSTM"]), rng.randint(1, 3)
    options = {name: rng.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
    options |= {"proj_size": 2} if kind == "LSTM" and rng.random() < 0.4 else {}
    options |= {"nonlinearity": rng.choice(["tanh", "relu"])} if kind == "RNN" else {}
    batch, steps = rng.choice([(), (1,), (3,)]), rng.randint(1, 5)
    shape = (*batch, steps, 3) if options["batch_first"] else (steps, *batch, 3)
    leading = (layers * (1 + options["bidirectional"]), *batch)
    state = (*leading, options.get("proj_size", 4))
    state = [state, (*leading, 4)] if kind == "LSTM" else state
    return layer(kind, 3, 4, layers, **options)(shape, *[state] * rng.randint(0, 1))


def attention(rng):
    flags = "bias", "add_bias_kv", "add_zero_attn", "batch_first"
    options = {name: rng.random() < 0.5 for name in flags}
    options |= {name: rng.choice([6, 6, 3]) for name in ("kdim", "vdim")}
    heads, batch = rng.choice([1, 2, 3]), rng.choice([(), (1,), (2,)])
    queries, keys = some(rng, 2, 1, 4, 70)

    def shape(length, width):
        return (*batch, length, width) if options["batch_first"] else (length, *batch, width)

    def mask(*shape):
        scores = np.random.default_rng(rng.randrange(99)).normal(size=shape)
        return rng.choice([None, scores, (scores > 0) & (np.arange(keys) > 0)])

    return layer("MultiheadAttention", 6, heads, **options)(
        shape(queries, 6),
        shape(keys, options["kdim"]),
        shape(keys, options["vdim"]),
        key_padding_mask=mask(*batch, keys),
        attn_mask=mask(*rng.choice([(), (heads * max(batch, default=1),)]), queries, keys),
        **{name: rng.random() < 0.5 for name in ("need_weights", "average_attn_weights")},
    )


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_lengths_act_as_a_packed_sequence(kind, mode):
    row = layer(kind, 4, 6, 2, batch_first=True, bidirectional=True)((3, 5, 4))
    (ours, theirs), lengths = twins(row.make, "float32"), np.array([2, 5, 3])

    def packed(x):
        y, state = theirs(torch.nn.utils.rnn.pack_padded_sequence(x, lengths, True, False))
        return torch.nn.utils.rnn.pad_packed_sequence(y, True)[0], state

    results = mode(differentiated)(ours, row.tensors("float32")[0], {"lengths": lengths})
    assert_all_close(results, expected_of(ours, theirs, *row.arguments(as_torch), packed), 2e-5)


@pytest.mark.parametrize("draw", [resizing, convolution, pooling, recurrent, attention])
def test_random_settings(draw):
    for seed in range(150):
        row = draw(random.Random(seed))
        try:
            compare(row, "float64", 1e-9)
        except Exception as error:
            error.add_note(f"seed {seed}: {row.name}")
            raise


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_rms_norms_default_epsilon(dtype):
    x = np.array([1e-4, -2e-4, 3e-4], dtype)
    assert_close(F.rms_norm(nn.tensor(x), 3), torch.rms_norm(torch.tensor(x), [3]), 1e-3)


@pytest.mark.parametrize(
    ("rule", "name", "options"),
    [
        (nn.init.XavierUniform(2), "xavier_uniform_", {"gain": 2}),
        (nn.init.XavierNormal(), "xavier_normal_", {}),
        (nn.init.KaimingUniform(5**0.5), "kaiming_uniform_", {"a": 5**0.5}),
        (nn.init.KaimingNormal(), "kaiming_normal_", {}),
        (
            nn.init.KaimingNormal(mode="fan_out", nonlinearity="tanh"),
            "kaiming_normal_",
            {"mode": "fan_out", "nonlinearity": "tanh"},
        ),
        (nn.init.TruncatedNormal(), "trunc_normal_", {}),
        (
            nn.init.TruncatedNormal(2, 1, 0, 6),
            "trunc_normal_",
            {"std": 2, "mean": 1, "a": 0, "b": 6},
        ),
        (nn.init.Orthogonal(3), "orthogonal_", {"gain": 3}),
    ],
)
def test_reset_rules_draw_from_pytorchs_distributions(rule, name, options):
    torch.manual_seed(0)
    shape, shares = (200, 60, 3, 3), [0.005, 0.1, 0.3, 0.5, 0.7, 0.9, 0.995]
    theirs = getattr(torch.nn.init, name)(torch.empty(shape), **options).numpy()
    ours = rule(np.random.default_rng(0), shape)
    assert_close(np.quantile(ours, shares), np.quantile(theirs, shares), 0.02, 0.02 * theirs.std())
