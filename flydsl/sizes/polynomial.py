"""Polynomials with integer coefficients, in numbered variables.

A compilation makes thousands, and SymPy takes about a millisecond for each.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

Monomial = tuple[int, ...]  # its variables in rising order, each as often as its power


class Polynomial:
    """`terms` has the coefficients that are not 0."""

    __slots__ = ("terms",)

    def __init__(self, terms: Iterable[tuple[Monomial, int]] = ()) -> None:
        sums: dict[Monomial, int] = {}
        for monomial, coefficient in terms:
            sums[monomial] = sums.get(monomial, 0) + coefficient
        self.terms = {monomial: coefficient for monomial, coefficient in sums.items() if coefficient}

    @staticmethod
    def number(value: int) -> Polynomial:
        return Polynomial([((), value)])

    @staticmethod
    def variable(number: int) -> Polynomial:
        return Polynomial([((number,), 1)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    @property
    def constant(self) -> int:
        return self.terms.get((), 0)

    @property
    def degree(self) -> int:
        return max(map(len, self.terms), default=0)

    @property
    def variables(self) -> set[int]:
        return {variable for monomial in self.terms for variable in monomial}

    def __add__(self, other: Polynomial) -> Polynomial:
        return Polynomial([*self.terms.items(), *other.terms.items()])

    def __sub__(self, other: Polynomial) -> Polynomial:
        return Polynomial([*self.terms.items(), *[(monomial, -c) for monomial, c in other.terms.items()]])

    def __mul__(self, other: Polynomial) -> Polynomial:
        return Polynomial((tuple(sorted(m + n)), a * b) for m, a in self.terms.items() for n, b in other.terms.items())

    def scaled(self, factor: int) -> Polynomial:
        return Polynomial((monomial, coefficient * factor) for monomial, coefficient in self.terms.items())

    def __floordiv__(self, divisor: Polynomial) -> Polynomial:
        """The quotient of long division in integers. A term that the divisor's first does not divide is left over."""
        first = max(divisor.terms, key=_rank)
        quotient, rest = Polynomial(), self
        while rest.terms:
            monomial = max(rest.terms, key=_rank)
            count, odd = divmod(rest.terms[monomial], divisor.terms[first])
            if odd or Counter(first) - Counter(monomial):
                rest -= Polynomial([(monomial, rest.terms[monomial])])
            else:
                term = Polynomial([(_monomial(Counter(monomial) - Counter(first)), count)])
                quotient, rest = quotient + term, rest - term * divisor
        return quotient

    def gcd(self, other: Polynomial) -> Polynomial:
        """Its first coefficient is positive."""
        a, b = (each // _content(each) for each in (self, other))
        small, large = sorted((a, b), key=lambda each: each.degree)
        if small.degree > 1 and small != large:
            common = _gcd_by_sympy(a, b)
        else:  # a linear one has no other factor
            common = small if large // small * small == large else Polynomial.number(1)
        return _content(self, other) * common.scaled(1 if common.terms[max(common.terms, key=_rank)] > 0 else -1)


def _rank(monomial: Monomial) -> Any:
    """An order that products keep: by degree, and then the earlier variables first."""
    return len(monomial), [-variable for variable in monomial]


def _monomial(powers: Counter[int]) -> Monomial:
    return tuple(sorted(powers.elements()))


def _content(*polynomials: Polynomial) -> Polynomial:
    """The greatest term that divides all of theirs."""
    terms = [term for each in polynomials for term in each.terms.items()]
    powers = functools.reduce(Counter.__and__, (Counter(monomial) for monomial, _ in terms))
    return Polynomial([(_monomial(powers), math.gcd(*(coefficient for _, coefficient in terms)))])


def _gcd_by_sympy(a: Polynomial, b: Polynomial) -> Polynomial:
    import sympy

    variables = sorted(a.variables | b.variables)
    ring = sympy.ring([f"x{variable}" for variable in variables], sympy.ZZ)[0]
    first, second = (ring({tuple(map(m.count, variables)): c for m, c in each.terms.items()}) for each in (a, b))
    common = first.gcd(second).items()
    return Polynomial((_monomial(Counter(dict(zip(variables, m, strict=True)))), int(c)) for m, c in common)
