"""Division that rounds down, with NumPy's results at zero and at the extremes."""

from nnkit.backends.cpu.library.casts import cast
from nnkit.backends.cpu.library.lanes import Lanes, unless_any, where
from nnkit.backends.cpu.library.polynomials import from_c_library


def divmod(x: Lanes, y: Lanes) -> tuple[Lanes, Lanes]:
    quotient, rest = _truncated_floats(x, y) if x.is_floating else _truncated_integers(x, y)
    overshot = (rest != 0) & ((rest < 0) != (y < 0))
    quotient, rest = where(overshot, quotient - 1, quotient), where(overshot, rest + y, rest)
    if not x.is_floating:
        return quotient, rest
    quotient = where(quotient == 0, quotient.call("copysign", x / y), quotient.call("rint"))
    return where(y == 0, x / y, quotient), rest.call("copysign", y)


def _truncated_integers(x: Lanes, y: Lanes) -> tuple[Lanes, Lanes]:
    # The processor would trap on 0, and on -1 under the lowest integer.
    negates = (y == -1) if x.is_signed else (y != y)
    divisor = where((y == 0) | negates, 1, y)
    wide = cast(x, "float64")  # vectors divide only as floats, which is exact below 2**52
    quick = cast(wide / cast(divisor, "float64"), x.dtype)
    divide = x.builder.sdiv if x.is_signed else x.builder.udiv
    quotient = unless_any(
        abs(wide) >= 2.0**52, quick, lambda: x.holding(divide(x.value, divisor.value))
    )
    return where(y == 0, 0, where(negates, -x, quotient)), x - quotient * divisor


def _truncated_floats(x: Lanes, y: Lanes) -> tuple[Lanes, Lanes]:
    if x.bits == 64:
        rest = from_c_library("fmod", x, y)
    else:  # float64 holds the product exactly while the quotient is small
        wide_x, wide_y = cast(x, "float64"), cast(y, "float64")
        whole = (wide_x / wide_y).call("trunc")
        quick = cast(wide_x - whole * wide_y, x.dtype)
        exact = (abs(whole) < 2.0**27) & (quick == quick)
        rest = unless_any(~exact, quick, lambda: from_c_library("fmod", x, y))
    return (x - rest) / y, rest
