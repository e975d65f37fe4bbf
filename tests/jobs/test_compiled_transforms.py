"""Every row of the op table under a compiled `vmap`, and in the body of a compiled `scan`."""

import numpy as np
import pytest

import nnkit as nn
from tests.autograd.op_table import ROWS, as_leaves
from tests.autograd.test_op_table import assert_all_close, for_rows
from tests.autograd.test_transforms import examples, looped


def scanned(function):
    return lambda *xs: nn.scan(lambda _, x: (None, function(*x)), None, xs)[1]


@pytest.mark.parametrize("transform", [nn.vmap, scanned])
@for_rows([x for x in ROWS if not x.random])
def test_each_op_matches_a_loop_for_any_count(row, transform):
    def run(over, *operands):
        y = over(row.ours)(*operands)
        wrt = [x for x in operands if x.requires_grad] if y.requires_grad else []
        return [y, *(nn.grad(y, wrt, upstream=y.detach() + 1) if wrt else [])]

    compiled = nn.compile(run)
    for count in (6, 7):
        operands = as_leaves([x[np.arange(count) % 2] for x in examples(row)], "float64")
        assert_all_close(compiled(transform, *operands), run(looped, *operands), 1e-8)
