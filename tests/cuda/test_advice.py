"""The advice about devices is pasted, and gives the numbers that the user meant."""

import re
import tomllib
from pathlib import Path

import pytest

import nnkit as nn
from tests.errors.test_advice import follow

ROWS = [
    ("t.cuda()", "y = $; y.device == 'cuda:0', d(y * y, t)", "True, 2 * X"),
    ("t = t.to('cuda') | t.is_cuda", "$", "True"),
    ("x.pin_memory().to('cuda')", "x.to('cuda')  # `drop the call`", "X"),
    ("model.cuda()", "$; model(x.to('cuda'))", "Y"),
    ("nn.cuda.is_available()", "$; model(x.to('cuda'))", "Y"),
    ("x = x.to('cuda') | x * t", 'd(x * t`.to("cuda:0")`, t)', "X"),
    ("model.to('cuda') | field.assign(x)", 'field.assign(x`.to("cuda:0")`); field', "X"),
]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0])
def test_the_advice_gives_what_was_meant(row, cuda):
    follow(*row)


def test_the_advised_extras_hold_cupy(install):
    install(None)
    with pytest.raises(nn.errors.DeviceError) as caught:
        nn.Linear(1, 1).to("cuda")
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    extras = re.findall(r'"\.\[(\w+)\]"', str(caught.value))
    assert len(extras) == 2
    for extra in extras:
        assert project["project"]["optional-dependencies"][extra][0].startswith(f"cupy-{extra}")
