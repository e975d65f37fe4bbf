"""The CPU backend: it compiles a graph to SIMD kernels, and runs them on a thread pool."""
