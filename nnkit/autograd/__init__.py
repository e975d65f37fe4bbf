"""Tensors, the one dispatch point, gradient rules, the backward pass, and tracing."""

from nnkit.autograd import tensor as tensor  # every op needs the `Tensor` class to be defined
