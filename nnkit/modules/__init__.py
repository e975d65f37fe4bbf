"""`Module` and the layers, one family to a file."""
