"""Function transforms: `vmap`, `jvp` and `scan`."""
