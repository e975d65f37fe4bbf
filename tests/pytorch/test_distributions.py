"""Each distribution gives PyTorch's shapes, values and gradients."""

import numpy as np
import pytest

import nnkit as nn
from tests.helpers import assert_close

torch = pytest.importorskip("torch")

# `a` is (2, 3), `b` is (3,), and `m` is (2, 3, 3); all are from 0.1 to 0.9.
TABLE = [
    "Normal(a, b)",
    "Uniform(-b, a + 1)",
    "Gamma(a * 5, b)",
    "Beta(a * 5, b * 5)",
    "Bernoulli(a)",
    "Bernoulli(logits=a * 9 - 4)",
    "Categorical(m)",
    "Categorical(logits=a * 9)",
    "Independent(Normal(m, b), 2)",
    "Independent(Categorical(m), 1)",
    "Independent(Normal(a, b), 0)",
    "MultivariateNormal(b, m @ m.mT)",
    "MultivariateNormal(a, precision_matrix=m[0] @ m[0].mT)",
    "MultivariateNormal(a[:, None], scale_tril=m.tril())",
]


@pytest.mark.parametrize("line", TABLE)
def test_it_agrees(line):
    rng = np.random.default_rng(0)
    arrays = [rng.uniform(0.1, 0.9, shape) for shape in [(2, 3), 3, (2, 3, 3)]]
    others = [x + rng.uniform(0, 0.09, x.shape) for x in arrays]
    nn.seed(0)
    draws, results = None, []
    for lib, gradient in ((nn, nn.grad), (torch, torch.autograd.grad)):
        leaves = [lib.tensor(x, requires_grad=True) for x in arrays + others]
        p, q = (
            eval(line, vars(lib.distributions) | dict(zip("abm", half, strict=True)))
            for half in (leaves[:3], leaves[3:])
        )
        draws = p.sample((4, 1)).numpy() if draws is None else draws
        assert p.sample((4, 1)).shape == draws.shape
        values = [p.log_prob(lib.tensor(draws)), p.log_prob(lib.tensor(draws[0, 0])), p.entropy()]
        values.append(lib.distributions.kl_divergence(p, q))
        values += [] if "Categorical" in line else [p.mean, p.variance]
        total = sum(x.sin().sum() for x in values) + 0 * sum(x.sum() for x in leaves)
        results.append([*values, *gradient(total, leaves)])
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs.detach(), rtol=1e-7, atol=1e-8)
