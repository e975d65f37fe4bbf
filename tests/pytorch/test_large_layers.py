"""Layers at sizes where uncompiled calls run on kernels too, and work is shared among threads."""

import numpy as np
import pytest

from tests.modules.layer_table import layer
from tests.pytorch.test_layers import compare

IMAGES, TOKENS = (9, 18, 31, 29), (5, 133, 200)
PADDING = np.arange(133) >= np.array([[133], [1], [64], [65], [100]])
ROWS = [
    layer("BatchNorm2d", 18)(IMAGES),
    layer("GroupNorm", 3, 18)(IMAGES),
    layer("RMSNorm", 200)(TOKENS),
    layer("Upsample", scale_factor=2)(IMAGES),
    layer("Upsample", (40, 20), mode="bilinear")(IMAGES),
    layer("Conv2d", 18, 21, 3, 2, 1, groups=3, padding_mode="reflect")(IMAGES),
    layer("ConvTranspose2d", 18, 5, 3, 2)(IMAGES),
    layer("MaxPool2d", 3, 2, 1)(IMAGES),
    layer("AdaptiveAvgPool2d", 7)(IMAGES),
    layer("GRU", 200, 37, batch_first=True, bidirectional=True)(TOKENS),
    layer("TransformerEncoderLayer", 200, 5, 70, 0.0, "gelu", batch_first=True)(
        TOKENS, src_key_padding_mask=PADDING
    ),
]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_large(row, mode):
    compare(row, "float32", 5e-5, mode)
