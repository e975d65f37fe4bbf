"""Checks of the settings that several layers share."""

from collections.abc import Collection
from numbers import Integral

from nnkit.errors import ArgumentError


def require_probability(name: str, value: float) -> None:
    if isinstance(value, bool) or not 0 <= value <= 1:
        raise ArgumentError(f"expected {name} between 0 and 1, got {value}")


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise ArgumentError(
            f"expected {name} to be one of {', '.join(map(repr, choices))}; got {value!r}"
        )


def require_counts(least: int = 1, /, **counts: object) -> None:
    for name, count in counts.items():
        if not isinstance(count, Integral) or count < least:
            raise ArgumentError(f"expected {name} to be an integer from {least}, got {count!r}")


def require_multiple(name: str, value: int, divisor_name: str, divisor: int) -> None:
    require_counts(**{name: value, divisor_name: divisor})
    if value % divisor:
        raise ArgumentError(
            f"expected {name} to be a multiple of {divisor_name}, got {value} and {divisor}"
        )
