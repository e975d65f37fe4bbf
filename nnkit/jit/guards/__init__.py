"""Finds the Python state that a trace depends on, and checks it before each call."""
