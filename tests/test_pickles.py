"""`version-1.pickle` was written before any module moved, with what the next step then gave."""

import pickle
from pathlib import Path

import numpy as np

from tests.helpers import assert_close


def test_an_old_pickle_loads_whole_and_trains_on():
    saved = pickle.loads(Path(__file__).with_name("version-1.pickle").read_bytes())
    model, ema = saved["model"], saved["ema"]
    x = np.linspace(-1, 1, 15, dtype="float32").reshape(5, 3)
    saved["optimizer"].step(model(x).sum().backward())
    ema.update()
    for tree, expected in zip((model, ema.model), saved["after a step"], strict=True):
        assert tree.state_dict().keys() == expected.keys()
        for name, values in tree.state_dict().items():
            assert_close(values, expected[name], 1e-4, 1e-5)
    assert_close(saved["cell"](x), saved["cell's output"])
    assert saved["empty"].weight.is_empty
    assert saved["empty"].build(0)(np.ones(2)).shape == (2,)
    model.eval()
    assert_close(saved["compiled"](x), model(x))
