import numpy as np
import pytest

import nnkit as nn
from tests.helpers import assert_close
from tests.test_imports import run

einops = pytest.importorskip("einops")

X = np.random.default_rng(0).normal(size=(5, 6, 4)).astype("float32")
CALLS = [
    lambda x: einops.rearrange(x, "b (n p) c -> b n (c p)", p=2),
    lambda x: einops.rearrange(x, "... c -> c (...) 1"),
    lambda x: einops.rearrange([x, x], "k b n c -> b (k n) c"),
    lambda x: einops.repeat(x, "b n c -> (b r) k n c", r=2, k=3),
    *[lambda x, op=op: einops.reduce(x, "b n c -> c b", op) for op in ("mean", "max", "prod")],
    lambda x: einops.reduce(x > 0, "b n c -> n", "any"),
    lambda x: einops.einsum(x, x, "b n c, b m c -> b n m"),
    lambda x: einops.pack([x, x[:, 0]], "b * c")[0],
]


@pytest.mark.parametrize("call", CALLS)
def test_a_tensor_gives_what_an_array_does(call):
    result = call(nn.tensor(X))
    assert isinstance(result, nn.Tensor)
    assert_close(result, call(X))


def test_gradients_reach_a_parameter():
    x = nn.Parameter.of(X)
    assert (einops.repeat(x, "b n c -> (b r) n c", r=3).sum().backward()[x] == 3).all()


@pytest.mark.parametrize("convert", [nn.tensor, np.asarray])
def test_one_trace_serves_all_sizes(convert):
    def function(x):
        patches = einops.rearrange(x, "b (n p) c -> b n (c p)", p=2)
        means = einops.reduce(
            einops.repeat(patches, "b n d -> b (r n) d", r=2), "b n d -> d", "mean"
        )
        return patches + einops.repeat(nn.tensor(means), "d -> b 1 d", b=x.shape[0])

    fast = nn.compile(function)
    for x in (X, X[:4], np.tile(X, (2, 3, 1)), np.tile(X, (3, 2, 1))):
        assert_close(fast(convert(x)), function(x))
    assert fast.traces == 1
    with pytest.raises(einops.EinopsError, match="can't divide"):
        fast(convert(X[:, :5]))


def test_either_may_be_imported_first():
    program = """
x = afresh().ones((2, 3))
print("einops" in sys.modules)
import einops
print(einops.reduce(x, "a b -> a", "sum").size, einops.reduce(afresh().ones(3), "a ->", "sum").size)
"""
    assert run(program) == ["False", "2", "1"]
