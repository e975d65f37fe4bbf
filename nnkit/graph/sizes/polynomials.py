"""Polynomials with integer coefficients, in a canonical form: equal ones are equal tuples."""

from collections.abc import Callable, Iterable, Mapping
from math import gcd
from typing import Any, TypeAlias

Monomial: TypeAlias = tuple[int, ...]  # the numbers of its variables, sorted, each as its power
Polynomial: TypeAlias = tuple[tuple[Monomial, Any], ...]  # sorted, with no coefficient of 0


def constant(value: int) -> Polynomial:
    return (((), value),) if value else ()


def variable(number: int) -> Polynomial:
    return (((number,), 1),)


def variables(p: Polynomial) -> set[int]:
    return {number for monomial, _ in p for number in monomial}


def collected(terms: Iterable[tuple[Monomial, Any]]) -> Polynomial:
    sums: dict[Monomial, Any] = {}
    for monomial, factor in terms:
        sums[monomial] = sums.get(monomial, 0) + factor
    return tuple(sorted([term for term in sums.items() if term[1]]))


def add(p: Polynomial, q: Polynomial) -> Polynomial:
    return collected(p + q)


def subtract(p: Polynomial, q: Polynomial) -> Polynomial:
    return collected([*p, *[(monomial, -factor) for monomial, factor in q]])


def multiply(p: Polynomial, q: Polynomial) -> Polynomial:
    return collected([(tuple(sorted(m + n)), a * b) for m, a in p for n, b in q])


def substitute(p: Polynomial, values: Mapping[int, Polynomial]) -> Polynomial:
    if not any(number in values for monomial, _ in p for number in monomial):
        return p
    terms: list[tuple[Monomial, Any]] = []
    for monomial, factor in p:
        term = constant(factor)
        for number in monomial:
            term = multiply(term, values.get(number, variable(number)))
        terms += term
    return collected(terms)


def _without(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    rest = list(monomial)
    for number in divisor:
        if number not in rest:
            return None
        rest.remove(number)
    return tuple(rest)


def divide(p: Polynomial, q: Polynomial) -> Polynomial | None:
    """The quotient by long division, or None if that leaves a remainder."""

    def leading(x: Polynomial) -> tuple[Monomial, int]:
        return max(x, key=lambda term: (len(term[0]), term[0]))

    divisor, scale = leading(q)
    quotient: Polynomial = ()
    while p:
        monomial, factor = leading(p)
        if factor % scale or (rest := _without(monomial, divisor)) is None:
            return None
        term = ((rest, factor // scale),)
        quotient, p = add(quotient, term), subtract(p, multiply(term, q))
    return quotient


def common_factor(p: Polynomial) -> Polynomial:
    """The largest single term that divides every term."""
    shared = list(p[0][0])
    for monomial, _ in p[1:]:
        shared = [x for n, x in enumerate(shared) if shared[: n + 1].count(x) <= monomial.count(x)]
    return ((tuple(shared), gcd(*[factor for _, factor in p])),)


def solutions(p: Polynomial) -> list[tuple[int, Polynomial]]:
    """Each variable that `p == 0` can be solved for in integers, with its value; the last first."""
    found = []
    for term in reversed(p):
        monomial, factor = term
        rest = tuple([other for other in p if other is not term])
        if len(monomial) == 1 and abs(factor) == 1 and monomial[0] not in variables(rest):
            found.append((monomial[0], multiply(rest, constant(-factor))))
    return found


def spell(p: Polynomial, name: Callable[[int], str]) -> str:
    products = [sorted(map(name, m)) + [str(c)] * (c != 1 or not m) for m, c in p]
    return " + ".join(sorted(map(" * ".join, products))) or "0"
