"""Sums an array that lies on a GPU over all ranks."""

from functools import cache
from typing import Any

from nnkit.errors import DeviceError
from nnkit.graph.primitives import Array
from nnkit.train.world import world


def sum_on_gpu(cupy: Any, array: Array, purpose: str) -> Array:
    """`array` is flat, contiguous, float32 or float64, and on the current device."""
    nccl, communicator = _communicator(array.device.id)
    world().meet(f"{purpose}\n{array.dtype}{list(array.shape)} on a GPU")
    total, stream = cupy.empty_like(array), cupy.cuda.get_current_stream()
    dtype = nccl.NCCL_FLOAT32 if array.dtype.itemsize == 4 else nccl.NCCL_FLOAT64
    communicator.allReduce(
        array.data.ptr, total.data.ptr, array.size, dtype, nccl.NCCL_SUM, stream.ptr
    )
    return total


@cache
def _communicator(device: int) -> tuple[Any, Any]:
    """A communicator belongs to the device that is current when it is made."""
    from cupy.cuda import nccl

    if not nccl.available:
        raise DeviceError(
            f"averaging gradients on cuda:{device} needs NCCL, which CuPy cannot load; install "
            "nvidia-nccl-cu13 (or nvidia-nccl-cu12, for CUDA 12)"
        )
    ranks = world()
    name = ranks.share(nccl.get_unique_id() if ranks.rank == 0 else None, "the start of NCCL")
    return nccl, nccl.NcclCommunicator(ranks.size, name, ranks.rank)
