"""Imports timm where there is no torchvision, as beside a CPU build of PyTorch from PyPI.

timm imports it for datasets and transforms, and its ResNets use nothing of it.
"""

import sys
from importlib.util import find_spec
from unittest.mock import MagicMock

_PARTS = "datasets models models.feature_extraction ops ops.misc transforms transforms.functional"


def import_timm():
    names = ["torchvision", *(f"torchvision.{part}" for part in _PARTS.split())]
    names = [] if find_spec("torchvision") else names
    sys.modules.update(dict.fromkeys(names, MagicMock()))
    try:
        import timm
    finally:
        for name in names:  # or transformers would take them for the real thing
            del sys.modules[name]
    return timm
