"""Tensor operations, each beside its gradient rule. `Tensor` adopts them as its methods."""

import lazy_loader

__getattr__ = lazy_loader.attach(__name__, ["fft", "linalg"])[0]  # for `nn.fft` and `nn.linalg`
