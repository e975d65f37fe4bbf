"""`Tensor`, and the ways to ask for and to define gradients."""
