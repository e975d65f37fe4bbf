"""Seeded random settings of the layers that have many, and the reset rules, against PyTorch."""

import random

import numpy as np
import pytest

import nnkit as nn
from nnkit import functional as F
from tests.helpers import assert_close
from tests.modules.layer_table import layer
from tests.pytorch.test_layers import compare

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")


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


@pytest.mark.parametrize("draw", [resizing])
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
