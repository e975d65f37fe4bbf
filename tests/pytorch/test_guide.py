"""Each pair in the guide's table of tensor spellings gives one result in both libraries."""

import re
from pathlib import Path

import numpy as np
import pytest

import nnkit as nn
from nnkit import functional as F
from tests.helpers import assert_close

torch = pytest.importorskip("torch")

GUIDE = (Path(__file__).parents[2] / "docs" / "pytorch.md").read_text("utf-8")
SECTION = GUIDE.partition("\n## Tensors\n")[2].partition("\n## ")[0]
PAIRS = [
    pair
    for row in re.findall(r"^\| (`.*) \| (.*) \|$", SECTION, re.M)
    for pair in zip(*(re.findall("`(.*?)`", cell) for cell in row), strict=True)
]


@pytest.mark.parametrize(("theirs", "ours"), PAIRS)
def test_spellings(theirs, ours):
    rng = np.random.default_rng(0)
    x, y = rng.random((2, 3, 4), np.float32) * 3
    arrays = {"x": x, "y": y, "index": rng.integers(4, size=(3, 4))}
    scope = {"array": x, "torch": torch, "nn": nn}
    expected = eval(
        theirs, scope | {"F": torch.nn.functional} | {k: torch.tensor(v) for k, v in arrays.items()}
    )
    result = eval(ours, scope | {"F": F} | {k: nn.tensor(v) for k, v in arrays.items()})
    if not isinstance(expected, tuple):
        result, expected = [result], [expected]
    for got, wanted in zip(map(np.asarray, result), map(np.asarray, expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if "random" not in ours:
            assert_close(got, wanted)


def test_the_table_is_found():
    assert len(PAIRS) > 40


def test_their_functions_say_that_our_tensors_are_not_theirs():
    x = nn.ones((2, 3))
    for function in (torch.relu, torch.nn.Linear(3, 2), lambda x: torch.cat([x, x])):
        with pytest.raises(TypeError, match="was given an nnkit tensor"):
            function(x)
    assert (torch.ones(3) + x).tolist() == [[2, 2, 2]] * 2
    assert torch.from_dlpack(x).tolist() == x.tolist()


@pytest.mark.parametrize("theirs", [torch.ones(2), torch.nn.Linear(2, 2)])
def test_their_state_in_our_module_is_refused(theirs):
    model = nn.Linear(2, 2)
    model.extra = theirs
    with pytest.raises(nn.Error, match=r"'extra'.*never be saved"):
        model.build(0)
