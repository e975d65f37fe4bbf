"""`load`: what it reads from, how that is matched with a tree, and advice if it does not fit."""
