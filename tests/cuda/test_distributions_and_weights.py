"""Distributions, parametrized weights, `nn.call` and L-BFGS give the CPU's results."""

import numpy as np
import pytest

import nnkit as nn
from nnkit import distributions as D
from tests.helpers import assert_close

X = np.random.default_rng(0).uniform(0.1, 0.9, (2, 3))


def drawn(d):
    return d.log_prob(d.sample()) + d.entropy() + D.kl_divergence(d, d)


def fitted(x, make):
    model = nn.visitors.parametrize(nn.Linear(3, 2), "weight", make).to(x.device).build(0).eval()
    nn.optim.LBFGS(model, 0.1, max_iter=3).step(lambda: model(x).square().mean())
    return nn.call(model.train(), {"bias": x[:, 0]}, x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: drawn(D.Normal(0, x)) + drawn(D.Uniform(0, x)) + drawn(D.Bernoulli(x)),
        lambda x: drawn(D.Categorical(x)) + drawn(D.MultivariateNormal(x[:, 0], x @ x.T)),
        lambda x: nn.grad(D.Beta(x, 2).rsample().sum(), x) + drawn(D.Gamma(x, 1)),
        lambda x: fitted(x, nn.WeightNorm) + fitted(x, nn.SpectralNorm),
    ],
)
def test_the_same_results(function, cuda):
    results = []
    for device in (cuda, "cpu"):
        nn.seed(0)
        results.append(function(nn.tensor(X, "float32", device, requires_grad=True)))
    assert results[0].device == cuda
    assert_close(*results, 1e-4, 1e-4)
