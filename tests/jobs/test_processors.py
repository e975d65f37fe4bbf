"""The micro-kernels of lesser x86 processors, as far as this one can run them."""

import pytest

from nnkit.backends.cpu.target import has_feature, is_x86
from tests.backends.processors import run_on

CASES = {"": "None", "+avx2,+fma,+f16c": "avx2", "+avx2,+fma,+f16c,+avxvnni": "avxvnni"}
CASES = {x: dots for x, dots in CASES.items() if is_x86() and (not x or has_feature(dots))}


@pytest.mark.parametrize(("features", "dots"), CASES.items())
def test_products(features, dots):
    path = "tests/backends/test_products.py"
    run_on("x86-64", features, path, "float64_reference", EXPECTED_DOTS=f"None,{dots}")
