"""What a module can declare: parameters, buffers and scalars, and how they are reset."""

from nnkit.fields import init as init
