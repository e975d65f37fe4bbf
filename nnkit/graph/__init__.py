"""Dtypes, primitives, the traced graph and the passes over it. Knows no device."""
