"""Groups an optimized graph into steps, and gives each value its memory."""
