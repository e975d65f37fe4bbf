"""What the tests of quantized models share."""

import numpy as np
import pytest

import nnkit as nn

SCHEMES = [("int8", None), ("int8", "row"), ("int4", None), ("int4", 64), ("int4", "row")]
IDS = np.random.default_rng(0).integers(0, 11, (2, 5))


class Net(nn.Module):
    """No width is a whole number of groups, and the head is tied to the table."""

    def __init__(self):
        self.embed = nn.Embedding(11, 70)
        self.up, self.down = nn.Linear(70, 45), nn.Linear(45, 70)
        self.norm, self.head = nn.LayerNorm(70), nn.Linear(70, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.norm(self.down(self.up(self.embed(ids)).tanh())))


def parts(tree):
    """The exact integers, scales and floats, comparable with ==."""
    return {
        name: (x.dtype.name, x.shape, x.tobytes())
        for name, x in nn.visitors.state_dict(tree).items()
    }


def schemes(tree):
    return {name: tuple(field.scheme) for name, field in nn.walk(tree) if field.scheme}


def assert_near(actual, expected, share=0.03):
    """Within a share of the norm, which leaves room for quantized activations."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual, expected = (x.numpy().astype("float64") for x in (actual, expected))
    assert np.linalg.norm(actual - expected) <= share * np.linalg.norm(expected)


@pytest.fixture(autouse=True)
def without_kernels(request, monkeypatch):
    """Each takes a while to compile, so only tests with "kernels" in their names use any."""
    if "kernels" not in request.node.name:
        monkeypatch.setenv("NNKIT_JIT", "0")
