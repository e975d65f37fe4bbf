"""Where primitives run: `cpu` on NumPy and generated kernels, `cuda` on CuPy."""
