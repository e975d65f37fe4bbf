"""Quantization schemes: how many bits a matrix's integers have, and how many share a scale."""

from collections.abc import Sequence
from numbers import Integral
from typing import Literal, NamedTuple, TypeAlias

from nnkit.errors import ArgumentError, DTypeError
from nnkit.graph.primitives import RUN

Group: TypeAlias = int | Literal["row"] | None  # as a caller gives it; None is the default


class Scheme(NamedTuple):
    """With no `group`, a row has one scale."""

    bits: int
    group: int | None

    def __str__(self) -> str:
        return f"int{self.bits} " + (f"in groups of {self.group}" if self.group else "by row")

    def parts(self, rows: int, width: int) -> list[tuple[str, tuple[int, int]]]:
        """The dtype and shape of the integers, and those of the scales that nnkit makes."""
        packed = -(-width // RUN) * RUN // 2
        return [
            ("int8", (rows, width)) if self.bits == 8 else ("uint8", (rows, packed)),
            ("bfloat16", (rows, -(-width // self.group))) if self.group else ("float32", (rows, 1)),
        ]


DEFAULTS = {"int8": Scheme(8, 32), "int4": Scheme(4, 32)}

# Attention's value projections: 2% of SmolLM2-135M, and a third of its error in int4.
_VALUES = "v_proj.weight", "v_proj_weight"


def scheme_named(dtype: object, group: Group) -> Scheme:
    if not isinstance(dtype, str) or dtype not in DEFAULTS:
        raise DTypeError(f'expected to quantize to "int8" or "int4", got {dtype!r}')
    if group is None:
        return DEFAULTS[dtype]
    if isinstance(group, Integral) and group > 0 and not group % RUN:
        return DEFAULTS[dtype]._replace(group=int(group))
    if group != "row":
        raise ArgumentError(f'expected a multiple of {RUN}, or "row", as the group; got {group!r}')
    return DEFAULTS[dtype]._replace(group=None)


def scheme_for(asked: Scheme, names: Sequence[str], is_table: bool) -> Scheme:
    """For the matrix that has these names. What 4 bits would harm the most gets 8."""
    is_sensitive = is_table or any(name.endswith(_VALUES) for name in names)
    return DEFAULTS["int8"] if is_sensitive and asked.bits < 8 else asked
