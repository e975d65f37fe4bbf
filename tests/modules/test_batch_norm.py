import numpy as np
import pytest

import nnkit as nn
from nnkit import errors
from nnkit import functional as F
from tests.helpers import assert_close, assert_equal, fingerprint

BATCH = np.array([[8.0, 1.0], [10.0, 1.0], [12.0, 4.0]], "float32")  # variances 4 and 3, unbiased


def test_training_moves_the_statistics_and_eval_uses_them(mode):
    norm = nn.BatchNorm1d(2, eps=0.0).build(0)
    run = mode(norm)
    assert_close(run(BATCH)[:, 0], [-(1.5**0.5), 0, 1.5**0.5])
    assert_close(norm.running_mean, [1.0, 0.2])
    assert_close(norm.running_var, [1.3, 1.2])
    norm.eval()
    assert_close(run(BATCH), (BATCH - [1.0, 0.2]) / np.sqrt([1.3, 1.2]))
    assert int(norm.num_batches_tracked) == 1


def test_no_momentum_keeps_the_plain_average():
    norm = nn.BatchNorm1d(2, momentum=None).build(0)
    for factor in (1, 2, np.nan, 6):
        norm(BATCH * factor)
    assert_close(norm.running_mean, [30, 6])


def test_a_frozen_block_acts_as_in_eval_mode_whatever_train_says(mode):
    block = nn.Sequential(nn.BatchNorm1d(2, eps=0.0)).build(0)
    run = mode(block)
    block.freeze().train()
    assert_equal(run(BATCH), BATCH)
    assert_equal(block[0].running_mean, [0, 0])
    block.unfreeze()
    run(BATCH)
    assert_close(block[0].running_mean, [1.0, 0.2])


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_a_batch_whose_statistics_are_not_finite_moves_none(value, mode):
    norm, batch = nn.BatchNorm1d(2).build(0), BATCH.copy()
    before, batch[0, 0] = fingerprint(norm), value
    mode(norm)(batch)
    assert fingerprint(norm) == before


def test_an_empty_batch_moves_nothing_and_has_zero_gradients():
    norm = nn.BatchNorm2d(2).build(0)
    before = fingerprint(norm)
    assert_equal(nn.grad(norm(nn.ones((0, 2, 3, 3))).sum(), norm.weight), [0, 0])
    assert fingerprint(norm) == before


def test_a_large_variance_survives_float16(mode):
    norm = nn.BatchNorm1d(1).build(0).eval()
    norm.running_var.assign(1e5)
    y = mode(norm.to("float16"))([[100.0]])
    assert (y.dtype.name, norm.running_var.dtype.name) == ("float16", "float32")
    assert float(y) == pytest.approx(0.3162, abs=2e-4)


def test_a_mean_far_from_zero_leaves_the_variance_exact(mode):
    norm = nn.BatchNorm1d(2, momentum=1.0).build(0)
    mode(norm)(BATCH + 1e5)
    assert_close(norm.running_var, [4, 3], rtol=1e-4)


def test_reset_restores_the_statistics_and_a_file_brings_eps_but_not_momentum(tmp_path):
    norm = nn.BatchNorm1d(2, eps=0.5, momentum=0.5).build(7)
    fresh = fingerprint(norm)
    norm(BATCH)
    norm.save(tmp_path / "norm.safetensors")
    loaded = nn.BatchNorm1d(2).load(tmp_path / "norm.safetensors")
    assert (loaded.eps, loaded.momentum, loaded.running_mean.tolist()) == (0.5, 0.1, [5, 1])
    assert fingerprint(norm.reset(7)) == fresh


def test_recompute_keeps_the_mask_and_moves_the_statistics_once(mode):
    plain = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout()).build(1)
    twin = plain.copy()
    expected = nn.grad(plain(BATCH).square().sum(), plain[1].weight)
    run = mode(lambda x: nn.grad(nn.recompute(twin)(x).square().sum(), twin[1].weight))
    assert_close(run(BATCH), expected)
    assert float(abs(expected).sum()) > 0
    assert int(twin[1].num_batches_tracked) == 1
    assert_close(twin[1].running_mean, plain[1].running_mean)
    assert_equal(twin[2].stream, plain[2].stream)


def test_large_channels_last_images_match_numpy():
    images = np.random.default_rng(0).normal(3, 2, (8, 32, 32, 16)).astype("float32")
    norm = nn.BatchNorm2d(16, momentum=1.0).build(0)
    y = norm(nn.tensor(images).moveaxis(-1, 1)).moveaxis(1, -1)
    rows = images.reshape(-1, 16).astype("float64")
    assert_close(y, (images - rows.mean(0)) / np.sqrt(rows.var(0) + 1e-5), atol=1e-5)
    assert_close(norm.running_var, rows.var(0, ddof=1))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 2), "more than one value.*drop_last.*eval"),
        ((3, 5), "5 channels"),
        ((3, 2, 2, 2), "2 or 3 axes"),
    ],
)
@pytest.mark.parametrize("affine", [True, False])
def test_a_wrong_batch_is_explained_and_changes_nothing(shape, message, affine):
    norm = nn.BatchNorm1d(2, affine=affine).build(0)
    before = fingerprint(norm)
    with pytest.raises(errors.ShapeError, match=message):
        norm(nn.ones(shape))
    assert fingerprint(norm) == before


def test_the_function_assigns_only_to_buffers():
    assert_close(F.batch_norm(BATCH, [1, 1], [4, 4], eps=0), (BATCH - 1) / 2)
    with pytest.raises(errors.DTypeError, match="Buffers"):
        F.batch_norm(BATCH, nn.zeros(2), nn.ones(2), training=True)


def test_a_trial_run_in_a_constructor_does_not_change_what_reset_restores():
    class Probing(nn.Module):
        def __init__(self, body):
            self.body = body
            self.head = nn.Linear(body(BATCH).shape[1], 1)
            self.head.bias.assign(3)

    norm = nn.BatchNorm1d(2).build(0)
    fresh = fingerprint(norm)
    assert_equal(Probing(norm).reset(0).head.bias, [3])
    assert fingerprint(norm) == fresh
