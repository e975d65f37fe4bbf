"""What a module can declare: parameters, buffers and scalars, and how they are reset."""
