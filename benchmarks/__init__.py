"""Timings beside other frameworks. Run each as `python -m benchmarks.<name>`."""
