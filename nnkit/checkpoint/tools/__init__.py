"""One file for each thing that is done to whole checkpoints. All of them stream."""

import numpy as np

# glibc keeps freed memory up to twice the largest allocation that it has seen freed. Without this
# one, every block's temporaries would fault in anew, which takes four fifths of a tool's time.
np.empty(12 << 20, np.uint8)
