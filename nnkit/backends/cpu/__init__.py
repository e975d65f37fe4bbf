"""The CPU: NumPy for single primitives, generated Numba kernels for whole graphs."""
