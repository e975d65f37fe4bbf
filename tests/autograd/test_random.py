import numpy as np
import pytest
from scipy import stats

import nnkit as nn
from tests.helpers import assert_equal

COUNT = 20_000


@pytest.fixture(autouse=True)
def _seeded():
    nn.seed(0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("draw", "law"),
    [(nn.random.uniform, stats.uniform(1, 2)), (nn.random.normal, stats.norm(1, 3))],
)
def test_continuous_laws(draw, law, dtype):
    first, second = (draw(COUNT, 1, 3, dtype).numpy() for _ in range(2))
    assert first.dtype == dtype
    assert stats.kstest(first, law.cdf).pvalue > 1e-3
    assert stats.pearsonr(first, second).pvalue > 1e-3


@pytest.mark.parametrize(
    ("draw", "shares"),
    [
        (lambda: nn.random.integers(-1, 2, COUNT) + 1, [1, 1, 1]),
        (lambda: nn.random.bernoulli(0.25, COUNT), [3, 1]),
        (lambda: nn.random.categorical(nn.log([1, 2, 5, 0]).broadcast_to((COUNT, 4))), [1, 2, 5]),
        (lambda: nn.stack([nn.random.permutation(3) for _ in range(900)]).argmax(1), [1, 1, 1]),
    ],
)
def test_discrete_laws(draw, shares):
    counts = np.bincount(draw().numpy())
    assert stats.chisquare(counts, np.array(shares) * counts.sum() / sum(shares)).pvalue > 1e-3


@pytest.mark.parametrize("count", [0, 1, 64, 65, 200_000])
def test_a_permutation_has_each_number_once(count, mode):
    assert_equal(np.sort(mode(nn.random.permutation)(count)), np.arange(count))


def test_a_seed_gives_one_sequence_compiled_or_not():
    def draws(function):
        nn.seed(5)
        return nn.stack([function() for _ in range(20)])

    def draw():
        return nn.random.integers(2**40, shape=3)

    assert_equal(draws(nn.compile(draw)), draws(draw))
    assert len(np.unique(draws(draw))) == 60


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: nn.random.normal(2, std=-1),
        lambda: nn.random.uniform(2, dtype="int64"),
        lambda: nn.random.uniform(-1),
        lambda: nn.random.integers(3, 3),
        lambda: nn.random.bernoulli([0.5, 1.5]),
        lambda: nn.random.categorical([np.nan, 0]),
        lambda: nn.random.categorical([-np.inf]),
    ],
)
def test_misuse_is_refused(misuse):
    with pytest.raises(nn.Error):
        misuse()


def test_extreme_parameters():
    assert not nn.random.bernoulli(1e-12, 1 << 26).any()
    assert 0.9 < (nn.random.normal(COUNT, std=1e25) / 1e25).std() < 1.1
    assert nn.random.integers(np.int64(1)) == 0
