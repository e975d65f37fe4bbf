"""`nn.compile`: guards, the cache of plans, and writing fields back."""
