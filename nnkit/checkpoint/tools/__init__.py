"""One file for each thing that is done to whole checkpoints. All of them stream."""
