"""The `nnkit` command: a thin front on `nnkit.checkpoint`."""
