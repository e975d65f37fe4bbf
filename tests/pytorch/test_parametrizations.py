"""Weight norm and spectral norm, from files that PyTorch wrote under its old and new names."""

import warnings
from functools import partial

import numpy as np
import pytest

import nnkit as nn
from tests.helpers import assert_close

torch = pytest.importorskip("torch")

LAYERS = {
    "linear": (lambda lib: lib.Linear(4, 3), "weight", (2, 4)),
    "convolution": (lambda lib: lib.Conv1d(4, 3, 2), "weight", (2, 4, 5)),
    "transposed": (lambda lib: lib.ConvTranspose1d(4, 4, 2), "weight", (2, 4, 5)),
    "cell": (lambda lib: lib.GRUCell(4, 3), "weight_ih", (2, 4)),
}
NORMS = [
    ("weight_norm", nn.WeightNorm, {}),
    ("weight_norm", nn.WeightNorm, {"dim": None}),
    ("weight_norm", nn.WeightNorm, {"dim": 1}),
    ("spectral_norm", nn.SpectralNorm, {}),
    ("spectral_norm", nn.SpectralNorm, {"n_power_iterations": 2, "dim": 1}),
]


@pytest.mark.parametrize("is_old", [True, False], ids=["old", "new"])
@pytest.mark.parametrize(("name", "make", "options"), NORMS)
@pytest.mark.parametrize("layer", LAYERS)
def test_a_file_loads_and_training_goes_on_alike(layer, name, make, options, is_old, tmp_path):
    build, key, shape = LAYERS[layer]
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        apply = getattr(torch.nn.utils if is_old else torch.nn.utils.parametrizations, name)
        theirs = torch.nn.Sequential(apply(build(torch.nn), key, **options))
    x = np.random.default_rng(0).normal(size=shape).astype("float32")
    their_optimizer = torch.optim.SGD(theirs.parameters(), 0.3)

    def their_step():
        their_optimizer.zero_grad()
        (loss := theirs(torch.from_numpy(x)).square().mean()).backward()
        their_optimizer.step()
        return loss.item()

    their_step()
    torch.save(theirs.state_dict(), path := tmp_path / "model.pt")
    ours = nn.visitors.parametrize(nn.Sequential(build(nn)), f"0.{key}", partial(make, **options))
    assert_close(ours.load(path).eval()(x), theirs.eval()(torch.from_numpy(x)).detach())
    if is_old and make is nn.SpectralNorm:  # which updates its two vectors in the other order
        return
    optimizer = nn.optim.SGD(ours.train(), 0.3)
    theirs.train()
    for _ in range(3):
        optimizer.step((loss := ours(x).square().mean()).backward())
        assert_close(loss, their_step())
    ours.save(path)
    if not is_old:
        theirs.load_state_dict(torch.load(path))
