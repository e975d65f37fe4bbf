"""One file for each format: how its tensors are found, and how they are written."""
