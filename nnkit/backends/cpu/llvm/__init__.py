"""Building blocks that emit LLVM IR: SIMD vectors, memory access, casts and math functions."""
