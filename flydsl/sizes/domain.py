"""The symbols of one program, the algebra on them, and what the program has come to assume about them."""

from __future__ import annotations

import math
import warnings
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import sympy

from flydsl.errors import Location, TraceError, user_location
from flydsl.sizes.queries import example, gcd, least, magnitude, most, same, surely
from flydsl.sizes.size import Extent, Size

Relation = Literal[">=", "==", "!="]
_LARGEST = (1 << 63) - 1


class Guard(NamedTuple):
    """`size` stands in this relation to 0."""

    size: Size
    relation: Relation
    location: Location | None = None

    def holds(self, values: dict[str, int]) -> bool:
        value = self.size.at(values)
        return value >= 0 if self.relation == ">=" else (value == 0) == (self.relation == "==")

    def __str__(self) -> str:
        right = self.size.domain.size(sum(c * term for term, c in _terms(-self.size.expr) if c > 0))
        return f"{self.size + right} {self.relation} {right}"


class Quotient(sympy.Function):
    """The floor quotient of a numerator that is never negative by a positive divisor."""

    is_integer = is_nonnegative = True


def _terms(expr: Any) -> list[tuple[Any, int]]:
    return [(term, int(coefficient)) for term, coefficient in expr.as_coefficients_dict().items()]


def _expr(extent: Extent) -> Any:
    return extent.expr if type(extent) is Size else sympy.Integer(extent)


def _text(expr: Any) -> str:
    """Python that means the same on unsigned integers, as long as the result is not negative."""
    if isinstance(expr, Quotient):
        return f"({_text(expr.args[0])} // {_text(expr.args[1])})"
    if expr.is_Symbol or expr.is_Integer:
        return str(expr)
    parts = []
    for term, coefficient in _terms(expr):
        powers = () if term == 1 else term.as_powers_dict().items()
        factors = sorted(_text(base) for base, power in powers for _ in range(power))
        factors += [str(abs(coefficient))] * (abs(coefficient) != 1 or not factors)
        parts.append((coefficient < 0, term == 1, " * ".join(factors)))
    text = " ".join(f"{'-' if negative else '+'} {product}" for negative, _, product in sorted(parts))
    return f"({text[2:] if text[0] == '+' else f'0 {text}'})"


class Domain:
    """Its symbols are called s0, s1 and so on. Each has a range, and a value in the example that is being compiled."""

    def __init__(self) -> None:
        self.symbols: dict[str, Size] = {}
        self.guards: dict[tuple[int, Relation], Guard] = {}
        self.tracing = False
        self.quiet = False  # about sizes that a trace fixes
        self.unaligned: list[Size] = []  # extents whose aligned values deserve another program
        self._ranges: dict[Any, tuple[int, int]] = {}
        self._examples: dict[str, int] = {}
        self._sizes: dict[Any, Size] = {}
        self._results: dict[tuple[Any, ...], Extent] = {}

    def symbol(self, example: int, low: int, high: int) -> Size:
        name = f"s{len(self.symbols)}"
        symbol = sympy.Symbol(name, integer=True)
        self._ranges[symbol], self._examples[name] = (low, high), example
        self.symbols[name] = self.size(symbol)
        return self.symbols[name]

    def size(self, expr: Any) -> Extent:
        expr = sympy.expand(expr)
        if expr.is_Integer:
            return int(expr)
        if expr not in self._sizes:
            size = Size(self, expr, _text(expr), 0)
            size.example = size.at(self._examples)
            self._sizes.setdefault(expr, size)
        return self._sizes[expr]

    # Arithmetic

    def apply(self, name: str, a: Extent, b: Extent) -> Extent:
        key = (name, *((id(x),) if type(x) is Size else x for x in (a, b)))
        if key not in self._results:
            if any(type(x) is Size and x.domain is not self for x in (a, b)):
                raise TraceError("a dynamic size of an earlier trace is still in use; take it from this call's tensors")
            self._results[key] = getattr(self, f"_{name}")(a, b)
        return self._results[key]

    def _add(self, a: Extent, b: Extent) -> Extent:
        return self.size(_expr(a) + _expr(b))

    def _sub(self, a: Extent, b: Extent) -> Extent:
        return self.size(_expr(a) - _expr(b))

    def _mul(self, a: Extent, b: Extent) -> Extent:
        return self.size(_expr(a) * _expr(b))

    def _gcd(self, a: Size, b: Size) -> Extent:
        return self.size(sympy.gcd(a.expr, b.expr))

    def _mod(self, a: Extent, b: Extent) -> Extent:
        return a - a // b * b

    def _floordiv(self, a: Extent, b: Extent) -> Extent:
        if b <= 0:
            return -a // -b if b < 0 else 1 // 0
        if type(b) is Size:
            whole = sympy.div(_expr(a), b.expr, domain="QQ")[0]
            whole = self.size(sum(c * term for term, c in whole.as_coefficients_dict().items() if c.is_Integer))
        else:
            whole = self.size(sum(c // b * term for term, c in _terms(_expr(a)) if c % b == 0 or term == 1))
        rest = a - whole * b
        guess = example(rest) // example(b)
        if surely(guess * b, rest) and surely(rest + 1, (guess + 1) * b):
            return whole + guess
        shift = min(least(rest), 0) // max(least(b), 1)
        rest -= shift * b
        constant = int(_expr(rest).as_coeff_Add()[0])
        factor = gcd(rest - constant, b)
        numerator = (rest - constant) // factor + constant // factor if factor > 1 else rest
        divisor = b // factor if factor > 1 else b
        if same(divisor, 1):
            return whole + shift + numerator
        if not (self.fits_kernels(numerator) and self.fits_kernels(divisor)):
            return int(a) // int(b)
        return whole + shift + self.size(Quotient(_expr(numerator), _expr(divisor)))

    @staticmethod
    def quotients(expr: Any) -> set[Quotient]:
        return set(expr.atoms(Quotient))

    def bounds(self, expr: Any) -> tuple[int, int]:
        """Each quotient is taken once as a number in its range, and once as its numerator less a remainder."""
        ranges, linear = dict(self._ranges), expr
        for quotient in expr.atoms(Quotient):
            (low, high), (small, large) = (self.bounds(part) for part in quotient.args)
            ranges[quotient] = (max(low, 0) // large, high // max(small, 1))
        while by_ints := [quotient for quotient in linear.atoms(Quotient) if quotient.args[1].is_Integer]:
            outer = max(by_ints, key=lambda quotient: (sympy.count_ops(quotient), str(quotient)))
            ranges[remainder := sympy.Dummy()] = (0, int(outer.args[1]) - 1)
            kept = {quotient: quotient for quotient in linear.atoms(Quotient) - {outer} if quotient.has(outer)}
            if (replaced := linear.xreplace(kept | {outer: (outer.args[0] - remainder) / outer.args[1]})) == linear:
                break
            linear = replaced
        lows, highs = zip(*(_interval(form, ranges) for form in {expr, linear}), strict=True)
        return math.ceil(max(lows)), math.floor(min(highs))

    # Questions

    def assume(self, size: Size, relation: Relation, location: Location | None = None) -> None:
        self.guards.setdefault((id(size), relation), Guard(size, relation, location))

    def _guard(self, size: Size, relation: Relation) -> None:
        self.assume(size, relation, user_location())

    def decide(self, size: Extent) -> bool:
        """Whether `size >= 0`."""
        if least(size) >= 0 or most(size) < 0:
            return least(size) >= 0
        self._guard(size if size.example >= 0 else -size - 1, ">=")
        return bool(size.example >= 0)

    def fits_kernels(self, size: Extent) -> bool:
        """Whether it is within the 64 bits that kernels compute in."""
        return magnitude(size) <= _LARGEST or (self.decide(_LARGEST - size) and self.decide(_LARGEST + size))

    def is_zero(self, size: Extent) -> bool:
        if type(size) is not Size:
            return bool(size == 0)
        constant = int(size.expr.as_coeff_Add()[0])
        if least(size) > 0 or most(size) < 0 or constant % gcd(size - constant):
            return False
        self._guard(size, "!=" if size.example else "==")
        return not size.example

    def fix(self, size: Size) -> int:
        if self.tracing and not self.quiet and (id(size - size.example), "==") not in self.guards:
            message = f"this needs a dynamic size as a Python number, here {size.example}; each value compiles anew"
            warnings.warn_explicit(message, RuntimeWarning, *(user_location() or ("flydsl", 0)))
        self._guard(size - size.example, "==")
        return size.example


def _interval(expr: Any, ranges: dict[Any, tuple[int, int]]) -> tuple[Fraction, Fraction]:
    """Measured from the low ends of the ranges, the terms of `m * n - m` no longer work against each other."""
    atoms = [atom for atom in ranges if expr.has(atom)]
    above = {atom: sympy.Dummy() for atom in atoms}
    spans = {above[atom]: ranges[atom][1] - ranges[atom][0] for atom in atoms}
    low = high = Fraction(0)
    shifted = sympy.expand(expr.xreplace({atom: above[atom] + ranges[atom][0] for atom in atoms}))
    for term, coefficient in shifted.as_coefficients_dict().items():
        powers = () if term == 1 else term.as_powers_dict().items()
        reach = Fraction(coefficient.p, coefficient.q) * math.prod(spans[base] ** int(power) for base, power in powers)
        low, high = low + (reach if term == 1 else min(reach, 0)), high + (reach if term == 1 else max(reach, 0))
    return low, high
