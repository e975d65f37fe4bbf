"""Storage, promotion, dispatch, the tape, backpropagation, tracing, and the trace cache."""
