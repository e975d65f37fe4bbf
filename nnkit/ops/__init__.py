"""Tensor operations, each beside its gradient rule. `Tensor` adopts them as its methods."""
