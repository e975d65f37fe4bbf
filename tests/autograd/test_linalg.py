"""What the op table leaves out of `nn.linalg` and `nn.fft`: failures, and unusual shapes."""

import re

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import nnkit as nn
from nnkit import errors
from nnkit import linalg as L
from nnkit.core.cache import forced
from tests.helpers import Holder, assert_close, fingerprint, forcing

SINGULAR, INDEFINITE = [[1.0, 0.0], [0.0, 0.0]], [[1.0, 2.0], [2.0, 1.0]]
FAILING = {
    "cholesky": (L.cholesky, "is not positive definite"),
    "solve": (lambda a: L.solve(a, [1.0, 0.0]), "is singular"),
    "solve_triangular": (lambda a: L.solve_triangular(a, [1.0, 0.0], upper=True), "has a zero"),
    "inv": (L.inv, "is singular"),
}


def random(*shape):
    return np.random.default_rng(0).normal(size=shape)


def gradient(function, a):
    a = nn.tensor(a, "float64", requires_grad=True)
    return nn.grad(function(a).sum(), a)


@pytest.mark.parametrize("name", FAILING)
def test_a_failure_names_its_matrix_and_the_advice_works(name):
    (function, complaint), a = FAILING[name], nn.tensor([[np.eye(2), SINGULAR]])
    message = rf"{name}: the matrix at \[0, 1\] in the stack {complaint}"
    with pytest.raises(errors.LinAlgError, match=message) as caught:
        function(a)
    result = function(eval(re.search("write (.*)", str(caught.value))[1]))
    assert_close(result[0, 0], function(nn.eye(2)), 1e-3)
    assert result.isfinite().all()
    assert function(nn.full((2, 2), np.nan)).isnan().any()


def assert_a_failed_step_changes_nothing(function, mode, device):
    model = Holder(scale=nn.Parameter.of(1.0), calls=nn.Buffer.of(0.0)).to(device)
    optimizer = nn.optim.SGD(model, 0.1)

    @mode
    def step(a):
        model.calls.assign(model.calls + 1)
        optimizer.step(function(model.scale * a).sum().backward())

    step(np.eye(2))
    before = fingerprint([model.scale, optimizer])
    with pytest.raises(errors.LinAlgError):
        step(np.array(SINGULAR))
    assert (fingerprint([model.scale, optimizer]), model.calls.item()) == (before, 2)


@pytest.mark.parametrize("function", [L.cholesky, L.inv])
def test_a_failed_step_changes_nothing(function, mode):
    assert_a_failed_step_changes_nothing(function, mode, "cpu")


@pytest.mark.parametrize("path", ["op by op", "native"])
def test_cholesky_reads_one_triangle_and_refuses_an_indefinite_matrix(path):
    with forcing(path):
        assert L.cholesky([[4.0, np.nan], [2.0, 5.0]]).tolist() == [[2, 0], [1, 2]]
        with pytest.raises(errors.LinAlgError, match="the matrix is not positive definite"):
            L.cholesky([[1.0, np.nan], INDEFINITE[1]])


@pytest.mark.parametrize("shape", [(3, 3), (5, 3), (3, 5), (1, 4)])
@pytest.mark.parametrize("full", [False, True])
def test_qr_and_svd_of_any_shape(shape, full):
    a, k, mode = random(2, *shape), min(shape), "complete" if full else "reduced"
    (q, r), (u, s, vh) = L.qr(nn.tensor(a), mode), L.svd(nn.tensor(a), full)
    assert [x.shape for x in (q, r, u, s, vh)] == [
        x.shape for x in (*np.linalg.qr(a, mode), *np.linalg.svd(a, full))
    ]
    assert_close(q @ r.triu(), a)
    assert_close(u[..., :k] * s[:, None] @ vh[:, :k], a)

    def invariants(a):
        """The last columns count only through the space that they span."""
        (q, r), (u, s, vh) = L.qr(a, mode), L.svd(a, full)
        spans = [x[:, k:] @ x[:, k:].T for x in (q, u, vh.T)]
        parts = *spans, q[:, :k] ** 2, r**2, u[:, :k] ** 2, s, vh[:k] ** 2
        return nn.concatenate([x.flatten() for x in parts])

    assert nn.gradcheck(invariants, a[0])


def test_equal_values_have_a_gradient_and_their_vectors_do_not():
    assert_close(gradient(lambda a: L.eigh(a).eigenvalues, np.eye(3)), np.eye(3))
    assert_close(gradient(lambda a: L.svd(a).S, np.eye(3)), np.eye(3))
    assert not gradient(lambda a: L.eigh(a).eigenvectors, np.eye(3)).isfinite().all()


def test_the_determinant_of_a_singular_matrix():
    stack = [[[1.0, 2.0], [2.0, 4.0]], INDEFINITE, np.zeros((2, 2))]
    assert_close(gradient(L.det, stack), [[[4, -2], [-2, 1]], [[1, -2], [-2, 1]], np.zeros((2, 2))])
    assert [x.tolist() for x in L.slogdet(stack)] == [
        [0, -1, 0],
        [-np.inf, pytest.approx(np.log(3)), -np.inf],
    ]
    with pytest.raises(errors.LinAlgError, match=r"gradient of slogdet: the matrix at \[0\]"):
        gradient(lambda a: L.slogdet(a).logabsdet, stack)


@pytest.mark.parametrize("function", [L.eigh, L.qr, L.svd, L.slogdet])
def test_a_matrix_that_is_not_finite_spoils_only_its_own_results(function):
    results = function(np.stack([np.eye(3), np.full((3, 3), np.inf)]))
    assert all(x[0].isfinite().all() and x[1].isnan().all() for x in results)


def test_matrices_with_no_rows_or_columns():
    a = nn.zeros((2, 0, 0))
    assert [x.tolist() for x in (L.det(a), *L.slogdet(a))] == [[1, 1], [1, 1], [0, 0]]
    assert {x.shape for x in (L.cholesky(a), L.inv(a), L.eigh(a)[1], L.solve(a, a))} == {a.shape}
    assert_close(L.qr(nn.zeros((2, 0)), "complete").Q, np.eye(2))
    assert_close(L.svd(nn.zeros((0, 2))).Vh, np.eye(2))


def test_blas_keeps_to_one_thread_only_meanwhile(monkeypatch):
    def counts():
        return {x["num_threads"] for x in threadpool_info() if "numpy" in x["filepath"]}

    seen, det = [], np.linalg.det
    monkeypatch.setattr(np.linalg, "det", lambda a: seen.append(counts()) or det(a))
    with threadpool_limits(2, "blas"):
        L.det(nn.eye(64))
        assert (seen, counts()) == ([{1}], {2})


def test_a_large_product_of_thin_matrices_takes_no_blas():
    with forced(None) as log:
        assert_close(nn.ones((400, 8)) @ nn.ones((8, 400)), np.full((400, 400), 8))
    assert [name for name, _ in log] == ["matmul"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda: L.cholesky(nn.ones((2, 3))),
            r"square matrix or a stack of them, got shape \(2, 3",
        ),
        (lambda: L.svd(nn.ones(3)), "svd expects a matrix"),
        (lambda: L.solve(nn.eye(3), nn.ones((2, 3))), r"3 rows.*pass b\[\.\.\., None\]"),
        (lambda: L.solve(nn.ones((2, 1, 1)), nn.ones((3, 1, 1))), "do not broadcast"),
        (lambda: L.qr(nn.eye(2), "r"), '"reduced" or "complete"'),
        (lambda: L.eigh(nn.eye(2), "lower"), "UPLO"),
        (lambda: nn.fft.rfft(nn.ones(4), norm="none"), "expected the norm"),
        (lambda: nn.fft.rfft(nn.ones(0)), "a length from 1, got 0"),
        (lambda: nn.fft.irfft(nn.ones((4, 3))), r"\(real, imaginary\) last"),
        (lambda: nn.fft.stft(nn.ones(7), 8, center=False), "fill a frame of 8"),
        (lambda: nn.fft.stft(nn.ones(9), 8, window=nn.ones(4)), "window of win_length 8"),
        (lambda: nn.fft.stft(nn.ones(9), 8, win_length=9), "win_length from 1 to 8"),
        (lambda: nn.fft.istft(nn.ones((4, 3, 2)), 8), r"\(\.\.\., 5, frames, 2\)"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(nn.Error, match=message):
        mistake()


def test_istft_refuses_windows_that_leave_gaps():
    def round_trip(x, hop, center):
        settings = {"window": np.hanning(9)[:-1], "center": center}
        return nn.fft.istft(nn.fft.stft(x, 8, hop, **settings), 8, hop, **settings)

    for hop, center in [(4, False), (8, True)]:
        with pytest.raises(errors.ArgumentError, match="center=True and a hop_length of at most"):
            round_trip(random(32), hop, center)
    assert_close(round_trip(random(32), 4, True), random(32))
