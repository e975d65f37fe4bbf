import numpy as np
import pytest
from scipy import special, stats

import nnkit as nn
from nnkit import distributions as D
from nnkit.distributions.gamma import _slope
from nnkit.errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError, StructureError
from tests.helpers import Holder, assert_close, assert_equal

COVARIANCE = [[2.0, 0.6], [0.6, 1.0]]


@pytest.fixture(autouse=True)
def seeded():
    nn.seed(0)


@pytest.mark.parametrize(
    ("make", "reference"),
    [
        (lambda: D.Normal(1, 2), stats.norm(1, 2)),
        (lambda: D.Uniform(-1, 3), stats.uniform(-1, 4)),
        (lambda: D.Gamma(0.2, 2), stats.gamma(0.2, scale=0.5)),
        (lambda: D.Gamma(1e5, 1), stats.gamma(1e5)),
        (lambda: D.Beta(0.5, 3), stats.beta(0.5, 3)),
    ],
)
def test_draws_densities_and_moments_are_scipys(make, reference):
    d = make()
    x = d.sample(1500)
    assert stats.kstest(x.numpy(), reference.cdf).pvalue > 0.01
    assert_close(d.log_prob(x), reference.logpdf(x.numpy().astype(float)), atol=1e-5)
    for ours, theirs in [(d.entropy(), "entropy"), (d.mean, "mean"), (d.stddev, "std")]:
        assert_close(ours, getattr(reference, theirs)())


def test_draws_of_vectors_and_classes():
    x = D.MultivariateNormal([1.0, -1.0], COVARIANCE).sample(4000).numpy()
    assert_close(np.cov(x.T), COVARIANCE, atol=0.12)
    assert_close(x.mean(0), [1, -1], atol=0.08)
    for d in (D.Categorical([3, 0, 1]), D.Categorical(logits=[np.log(3), -np.inf, 0])):
        assert_close(np.bincount(d.sample(4000).numpy()) / 4000, [0.75, 0, 0.25], 0.1, 0)
    assert_close(D.Bernoulli([0, 0.3, 1]).sample(4000).mean(0), [0, 0.3, 1], 0.1, 0)


def test_tiny_concentrations_give_draws_inside_the_support():
    a = nn.tensor([1e-4] * 200, requires_grad=True)
    for d in (D.Gamma(a, 1), D.Beta(a, a)):
        x = d.rsample()
        assert d.log_prob(x).isfinite().all()
        assert nn.grad(x.sum(), a, retain_graph=True).isfinite().all()
    assert 0.35 < x.mean() < 0.65


def test_the_gradient_of_a_gamma_draw_keeps_its_quantile():
    a, quantile = np.meshgrid(
        [0.01, 0.1, 0.9, 1, 3, 50, 1e4], [0.01, 0.3, 0.5, 0.9, 0.999, 1 - 1e-6]
    )
    low, middle, high = (
        np.log(special.gammaincinv(a * x, quantile)) for x in (0.99999, 1, 1.00001)
    )
    assert_close(_slope(nn.tensor(a), nn.tensor(middle)), (high - low) / (2e-5 * a), 1e-5, 0)


@pytest.mark.parametrize(
    ("make", "slopes"),
    [
        (lambda a, b: D.Normal(a, b), [1, 0]),
        (lambda a, b: D.Uniform(a, b), [0.5, 0.5]),
        (lambda a, b: D.Gamma(a, b), [1 / 3, -2 / 9]),
        (lambda a, b: D.Beta(a, b), [3 / 25, -2 / 25]),
    ],
)
def test_reparameterized_draws_give_the_gradient_of_the_mean(make, slopes):
    both = nn.tensor([2.0, 3.0], requires_grad=True)
    assert_close(nn.grad(make(*both).rsample(2000).mean(), both), slopes, 0.05, 0.05 * slopes[0])
    assert not make(*both).sample().requires_grad


def test_a_class_that_is_ruled_out_has_no_share_and_no_gradient():
    logits = nn.tensor([0, -np.inf, 1], requires_grad=True)
    d, open_ = D.Categorical(logits=logits), D.Categorical(logits=[0.0, 0, 0])
    assert_close(d.entropy(), D.Categorical(logits=[0.0, 1]).entropy())
    assert D.kl_divergence(open_, d) == np.inf
    gradient = nn.grad(d.entropy() + D.kl_divergence(d, open_) * 2 + d.log_prob(2), logits)
    assert gradient.isfinite().all()
    assert gradient[1] == 0


def test_a_compiled_function_draws_the_same_and_still_checks():
    def draw(x):
        classes, normal = D.Categorical(logits=x), D.Independent(D.Normal(0, x), 1)
        return classes.log_prob(classes.sample()) + normal.log_prob(normal.rsample())

    fast, x = nn.compile(draw), np.random.default_rng(0).uniform(1, 2, (7, 4))
    expected = [draw(x[:rows]) for rows in (7, 5)]
    nn.seed(0)
    for wanted in expected:
        assert_close(fast(x[: len(wanted)]), wanted)
    with pytest.raises(ArgumentError, match="scale of a Normal to be positive and finite, got -1"):
        fast(-x)
    assert fast.traces == 1


def test_a_distribution_keeps_the_values_that_a_field_had():
    loc = nn.Parameter.of([1.0])
    d = D.Normal(loc, loc)
    loc.assign(5)
    assert_close(d.log_prob(2.0).sum().backward()[loc], [1])
    with pytest.raises(StructureError, match="make the distribution in forward"):
        Holder(prior=d).build()


def test_sixteen_bits_are_widened():
    d = D.Normal(nn.zeros(2, "bfloat16"), 1)
    assert d.log_prob(d.sample()).dtype == "float32"


def test_two_families_have_the_estimate_that_the_error_advises():
    p, q = D.Uniform(0, 1), D.Normal(0, 1)
    with pytest.raises(DTypeError, match="no formula") as caught:
        D.kl_divergence(p, q)
    estimate = eval(str(caught.value).partition("write ")[2], {"p": p, "q": q})
    assert_close(estimate, np.log(2 * np.pi) / 2 + 1 / 6, atol=0.02)


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        ("Normal(np.nan, 1)", ArgumentError, "loc of a Normal to be finite, got nan"),
        ("Normal(0, [1, 0])", ArgumentError, "positive and finite, got 0"),
        ("Normal([0, 0, 0], [1, 1])", ShapeError, r"\(3,\)"),
        ("Uniform(1, 1)", ArgumentError, "high - low"),
        ("Uniform(0, 1).log_prob(2)", ArgumentError, "from low to high"),
        ("Gamma(0, 1)", ArgumentError, "concentration"),
        ("Gamma(1, 1).log_prob(-1)", ArgumentError, "at least 0, got -1"),
        ("Beta(1, -2)", ArgumentError, "concentration0"),
        ("Beta(1, 2).log_prob(2)", ArgumentError, "from 0 to 1"),
        ("Bernoulli(1.5)", ArgumentError, "from 0 to 1"),
        ("Bernoulli(0.5, 0.5)", ArgumentError, "either"),
        ("Bernoulli(0.5).log_prob(0.5)", ArgumentError, "0 or 1"),
        ("Bernoulli(0.5).rsample()", DTypeError, "call sample"),
        ("Categorical([1, -0.5])", ArgumentError, "at least 0"),
        ("Categorical([0, 0])", ArgumentError, "sum of probs"),
        ("Categorical(logits=[0, np.nan])", ArgumentError, "got nan"),
        ("Categorical(logits=[-np.inf])", ArgumentError, "largest logit"),
        ("Categorical([1, 1]).log_prob(-1)", OutOfRangeError, "the classes"),
        ("Categorical([1, 1]).log_prob(0.5)", ArgumentError, "whole numbers"),
        ("kl_divergence(Categorical([1]), Categorical([1, 1]))", ShapeError, "as many classes"),
        ("Independent(Normal(0, 1), 1)", ArgumentError, "0 to 0 axes"),
        ("MultivariateNormal([0, 0])", ArgumentError, "just one"),
        ("MultivariateNormal([0], np.eye(2))", ShapeError, "expected loc"),
        ("MultivariateNormal([0, 0], [[1, 2], [2, 1]])", nn.Error, "positive definite"),
        ("MultivariateNormal([0, 0], [[1, 0], [0.5, 1]])", ArgumentError, "symmetric"),
        ("MultivariateNormal([0, 0], scale_tril=[[1, 1], [0, 1]])", ArgumentError, "above"),
        ("MultivariateNormal([0, 0], np.eye(2)).log_prob([0])", ShapeError, "end in"),
    ],
)
def test_invalid_arguments_raise(mistake, error, words):
    with pytest.raises(error, match=words):
        eval(mistake, {**vars(D), "np": np})


def test_without_validation_a_value_outside_has_no_density():
    assert D.Uniform(0, 1, validate_args=False).log_prob(2) == -np.inf


def test_random_normal_takes_tensors():
    mean = nn.tensor([0.0, 10.0], "float64", requires_grad=True)
    std = nn.tensor([[1.0], [3.0], [0.0]], requires_grad=True)
    x = nn.random.normal(mean=mean, std=std)
    nn.seed(0)
    noise = nn.random.normal((3, 2), dtype="float64")
    assert_equal(x, mean + std * noise)
    grads = x.sum().backward()
    assert_close(grads[mean], [3, 3])
    assert_close(grads[std], noise.sum(1, keepdims=True))
    assert nn.random.normal((4, 2), mean, 1, "float16").dtype == "float16"
    with pytest.raises(ArgumentError, match="from 0"):
        nn.random.normal(std=-std)
