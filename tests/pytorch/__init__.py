"""Comparisons with PyTorch. They are skipped where it is not installed."""
