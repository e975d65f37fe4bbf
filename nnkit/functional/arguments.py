"""Checks of the settings that several layers share."""

from collections.abc import Collection, Sequence
from numbers import Integral
from typing import Any

from nnkit.errors import ArgumentError


def require_probability(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ArgumentError(f"expected {name} between 0 and 1, got {value}")


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise ArgumentError(
            f"expected {name} to be one of {', '.join(map(repr, choices))}; got {value!r}"
        )


def require_counts(least: int = 1, /, **counts: object) -> None:
    for name, count in counts.items():
        if not isinstance(count, Integral) or int(count) < least:
            raise ArgumentError(f"expected {name} to be an integer from {least}, got {count!r}")


def require_multiple(name: str, value: int, divisor_name: str, divisor: int) -> None:
    require_counts(**{name: value, divisor_name: divisor})
    if value % divisor:
        raise ArgumentError(
            f"expected {name} to be a multiple of {divisor_name}, got {value} and {divisor}"
        )


def each_axis(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    """A setting for each of `rank` axes, from that many or from one for all."""
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(values) not in (1, rank):
        raise ArgumentError(f"expected one {name}, or one for each of {rank} axes; got {value!r}")
    return values * (rank // len(values))


def counts_per_axis(name: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    counts = each_axis(name, value, rank)
    for count in counts:
        require_counts(least, **{name: count})
    return tuple(map(int, counts))
