"""Probability distributions over tensors, with PyTorch's arguments. They draw from `nn.rng`."""

from nnkit.distributions.continuous import MultivariateNormal, Normal, Uniform
from nnkit.distributions.discrete import Bernoulli, Categorical
from nnkit.distributions.distribution import Distribution, Independent, kl_divergence
from nnkit.distributions.gamma import Beta, Gamma

__all__ = [
    "Bernoulli",
    "Beta",
    "Categorical",
    "Distribution",
    "Gamma",
    "Independent",
    "MultivariateNormal",
    "Normal",
    "Uniform",
    "kl_divergence",
]
