"""The dtypes that files hold, and tensor specs: a dtype and a shape as one shared value."""

from functools import cached_property, lru_cache
from math import prod

from nnkit.graph.dtypes import DType, dtype_named
from nnkit.graph.primitives import Shape

# Each dtype's code in safetensors, and its bits. Names stand for dtypes wherever they can, so that
# reading a header never imports ml_dtypes.
DTYPES = {
    "bool": ("BOOL", 8),
    **{f"int{bits}": (f"I{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (f"U{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (f"F{bits}", bits) for bits in (16, 32, 64)},
    "bfloat16": ("BF16", 16),
    "complex64": ("C64", 64),
    "float8_e4m3fn": ("F8_E4M3", 8),
    "float8_e4m3fnuz": ("F8_E4M3FNUZ", 8),
    "float8_e5m2": ("F8_E5M2", 8),
    "float8_e5m2fnuz": ("F8_E5M2FNUZ", 8),
    "float8_e8m0fnu": ("F8_E8M0", 8),
    "float6_e2m3fn": ("F6_E2M3", 6),
    "float6_e3m2fn": ("F6_E3M2", 6),
    "float4_e2m1fn": ("F4", 4),
}
MOST_AXES = 32


class TensorSpec:
    """A dtype and a shape. Raises `ValueError` if no array can have them.

    Elements of under a byte are `packed`: such a tensor is handled as a flat array of bytes.
    """

    def __init__(self, dtype_name: str, shape: Shape) -> None:
        if len(shape) > MOST_AXES:
            raise ValueError(f"a tensor has {len(shape)} axes, and the limit is {MOST_AXES}")
        if min(shape, default=0) < 0 or prod(filter(None, shape)) >= 2**59:
            raise ValueError(f"a tensor has the impossible shape {shape}")
        self.dtype_name, self.shape, self.size = dtype_name, shape, prod(shape)
        self.code, self.bits = DTYPES[dtype_name]
        self.nbytes = self.size * self.bits // 8
        self.itemsize = max(self.bits // 8, 1)
        self.packed = self.bits < 8
        self.is_floating = "float" in dtype_name and not self.packed
        self.array_shape = (self.nbytes,) if self.packed else shape
        # A checksum starts with these, since they decide what the bytes mean.
        self.label = f"{self.code}{list(shape)}".encode()

    @cached_property
    def dtype(self) -> DType:
        return dtype_named("uint8" if self.packed else self.dtype_name)

    def __repr__(self) -> str:
        return f"{self.dtype_name}{list(self.shape)}"


spec_of = lru_cache(4096)(TensorSpec)
