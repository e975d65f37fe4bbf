"""Tensors, the one dispatch point, gradient rules, the backward pass, and tracing."""
