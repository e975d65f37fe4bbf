import numpy as np
import pytest
from scipy import stats

import nnkit as nn
from nnkit.core.modes import Watcher, watched_by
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
        (lambda: nn.random.categorical(nn.full((COUNT, 3), -1e9)), [1, 1, 1]),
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
        lambda: nn.random.uniform(2, 0, np.inf),
        lambda: nn.random.uniform(2, 0, 1e5, "float16"),
        lambda: nn.random.uniform(2, 1.001, 1.002, "bfloat16"),
        lambda: nn.random.integers(3, 3),
        lambda: nn.random.integers(2**63 - 2, 2**63 + 4),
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


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (0, 1, "bfloat16"),
        (0, 1, "float16"),
        (0.101, 0.104, "bfloat16"),
        (-2, -1, "bfloat16"),
        (1e6, 1e6 + 1, "float32"),
        (-3e38, 3e38, "float32"),
        (1e15, 1e15 + 1, "float64"),
    ],
)
def test_a_uniform_draw_stays_below_its_upper_bound(low, high, dtype, mode):
    values = mode(nn.random.uniform)(10_000, low, high, dtype).numpy().astype(float)
    assert low <= values.min() < values.max() < high
    assert ((values - low) / (high - low)).mean() == pytest.approx(0.5, abs=0.1)


def test_uniform_bounds_may_be_equal_or_reversed():
    assert nn.random.uniform(3, 2, 2).tolist() == [2, 2, 2]
    assert 1 < nn.random.uniform(10_000, 2, 1, "bfloat16").min() < 1.1


@pytest.mark.parametrize("bits", [0, 2**64 - 1])
def test_the_most_extreme_bits_draw_nothing_impossible(bits, monkeypatch):
    def extreme(state, like, round=0):
        return nn.tensor(np.array([2**63, bits, 2**63], "uint64"))

    monkeypatch.setattr(nn.random, "random_bits", extreme)
    with watched_by(Watcher()):  # op by op, so that no script keeps these bits
        assert nn.random.categorical([-np.inf, 0, -np.inf]) == 1
        assert nn.random.categorical([0, -60, -np.inf]) == 0
        assert nn.random.bernoulli([1.0] * 3).all()
        assert not nn.random.bernoulli([0.0] * 3).any()
        assert nn.random.normal(3).isfinite().all()
        assert (nn.random.uniform(3, 1, 2) < 2).all()


def test_a_huge_number_of_unlikely_classes_stays_unlikely():
    """Together they have probability 3e-10. Noise from 24 bits would pick one 4 times in all."""
    logits = nn.tensor(np.r_[0, np.full(2**16 - 1, -33.0)], "float32")
    assert not nn.random.categorical(logits.broadcast_to((1024, 2**16))).any()
