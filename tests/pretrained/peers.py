import numpy as np
import pytest

from benchmarks.timm_import import import_timm

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")
timm = import_timm()


def assert_matches(ours, theirs, tolerance=1e-4):
    """Relative to the largest value."""
    theirs = theirs.detach().float().numpy()
    assert ours.shape == theirs.shape
    assert np.abs(ours.to("float32").numpy() - theirs).max() <= tolerance * np.abs(theirs).max()


def load_strictly(kind, folder, **options):
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model
