"""Rewrites of a graph into one that computes the same at less cost."""
