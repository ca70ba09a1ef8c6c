"""The symbols of one program, the algebra on them, and what the program has come to assume about them."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import warnings
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from flydsl.errors import Location, TraceError, user_location
from flydsl.sizes.polynomial import Polynomial
from flydsl.sizes.queries import example, gcd, lower_bound, magnitude, provably_le, same, symbols_in, upper_bound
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
        right = self.size.domain.size(Polynomial((term, -c) for term, c in self.size.expr.terms.items() if c < 0))
        return f"{self.size + right} {self.relation} {right}"


class Form(NamedTuple):
    """`numerator / denominator`, in variables that are each measured from the low end of their range."""

    numerator: Polynomial
    denominator: int = 1


class Variable(NamedTuple):
    """A symbol, or the floor quotient of `parts`: a numerator that is never negative, and a positive divisor.

    It has two `forms`. In the second, a quotient by an int is its numerator less a remainder, which is a variable too.
    """

    text: str
    example: int
    forms: tuple[Form, Form]
    names: frozenset[str]
    parts: tuple[Extent, ...] = ()


def _expr(extent: Extent) -> Polynomial:
    return extent.expr if type(extent) is Size else Polynomial.number(extent)


class Domain:
    """Its symbols are called s0, s1 and so on. Each has a range, and a value in the example that is being compiled."""

    def __init__(self) -> None:
        self.symbols: dict[str, Size] = {}
        self.guards: dict[tuple[int, Relation], Guard] = {}
        self.tracing = False
        self.quiet = False  # about sizes that a trace fixes
        self.unaligned: list[Size] = []  # extents whose aligned values deserve another program
        self.variables: dict[int, Variable] = {}  # of its polynomials
        self._numbers = itertools.count()  # threads may compile in one domain
        self._quotients: dict[tuple[Polynomial, Polynomial], int] = {}  # by numerator and divisor
        self._spans: dict[int, int] = {}  # of each variable's range
        self._partitions: list[tuple[Polynomial, Polynomial]] = []  # sums of quotients, and what they come to
        self._bounds: dict[Polynomial, tuple[int, int]] = {}  # of polynomials without a constant
        self._sizes: dict[Polynomial, Size] = {}
        self._results: dict[tuple[Any, ...], Extent] = {}

    def symbol(self, example: int, low: int, high: int) -> Size:
        name = f"s{len(self.symbols)}"
        number, form = self._ranging(low, high)
        self.variables[number] = Variable(name, example, (form, form), frozenset([name]))
        self.symbols[name] = self.size(Polynomial.variable(number))
        return self.symbols[name]

    def _ranging(self, low: int, high: int) -> tuple[int, Form]:
        self._spans[number := next(self._numbers)] = high - low
        return number, Form(Polynomial([((number,), 1), ((), low)]))

    def size(self, expr: Polynomial) -> Extent:
        if not expr.degree:
            return expr.constant
        if (known := self._sizes.get(expr)) is not None:
            return known
        if (joined := self._joined(expr)) is not None:
            return self.size(joined)
        value = sum(c * math.prod([self.variables[k].example for k in term]) for term, c in expr.terms.items())
        return self._sizes.setdefault(expr, Size(self, expr, value))

    def text(self, expr: Polynomial, spell: Callable[[Variable], str] = operator.attrgetter("text")) -> str:
        """Python that means the same on unsigned integers, as long as the result is not negative."""
        parts = []
        for term, coefficient in expr.terms.items():
            factors = sorted(spell(self.variables[variable]) for variable in term)
            if coefficient == 1 and len(factors) == len(expr.terms) == 1:
                return factors[0]
            factors += [str(abs(coefficient))] * (abs(coefficient) != 1 or not factors)
            parts.append((coefficient < 0, not term, " * ".join(factors)))
        text = " ".join(f"{'-' if negative else '+'} {product}" for negative, _, product in sorted(parts))
        return f"({text[2:] if text[0] == '+' else f'0 {text}'})"

    def _joined(self, expr: Polynomial) -> Polynomial | None:
        """With a whole in the place of its pieces, if it has all of them."""
        for pieces, whole in self._partitions:
            (first,) = next(iter(pieces.terms))
            for term in (term for term in expr.terms if first in term):
                factor = Polynomial([(term, expr.terms[term])]) // Polynomial.variable(first)
                if (pieces * factor).terms.items() <= expr.terms.items():
                    return expr + (whole - pieces) * factor
        return None

    # Arithmetic

    def apply(self, name: str, a: Extent, b: Extent) -> Extent:
        key = name, (id(a),) if type(a) is Size else a, (id(b),) if type(b) is Size else b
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
        return self.size(a.expr.gcd(b.expr))

    def _mod(self, a: Extent, b: Extent) -> Extent:
        return a - a // b * b

    def _floordiv(self, a: Extent, b: Extent) -> Extent:
        if b <= 0:
            return -a // -b if b < 0 else 1 // 0
        if type(b) is Size:
            whole = self.size(_expr(a) // b.expr)
        else:
            whole = self.size(
                Polynomial((term, c // b) for term, c in _expr(a).terms.items() if c % b == 0 or not term)
            )
        rest = a - whole * b
        guess = example(rest) // example(b)
        if provably_le(guess * b, rest) and provably_le(rest + 1, (guess + 1) * b):
            return whole + guess
        shift = min(lower_bound(rest), 0) // max(lower_bound(b), 1)
        rest -= shift * b
        constant = _expr(rest).constant
        factor = gcd(rest - constant, b)
        numerator = (rest - constant) // factor + constant // factor if factor > 1 else rest
        divisor = b // factor if factor > 1 else b
        if same(divisor, 1):
            return whole + shift + numerator
        if not (self.fits_kernels(numerator) and self.fits_kernels(divisor)):
            return int(a) // int(b)
        return whole + shift + self._quotient(numerator, divisor)

    def _quotient(self, numerator: Extent, divisor: Extent) -> Size:
        if (key := (_expr(numerator), _expr(divisor))) not in self._quotients:
            low, high = (
                max(lower_bound(numerator), 0) // upper_bound(divisor),
                upper_bound(numerator) // max(lower_bound(divisor), 1),
            )
            number, plain = self._ranging(low, high)
            exact = plain
            if type(divisor) is int:
                (whole, scale), rest = self._form(key[0], 1), self._ranging(0, divisor - 1)[1].numerator
                exact = Form(whole - rest.scaled(scale), scale * divisor)
            parts, text, value = (
                (numerator, divisor),
                f"({numerator} // {divisor})",
                example(numerator) // example(divisor),
            )
            self.variables[number] = Variable(text, value, (plain, exact), symbols_in(parts), parts)
            self._quotients.setdefault(key, number)
            if type(divisor) is int:
                self._note_partition(key[0] - _expr(key[0].constant % divisor), divisor)
        size: Size = self.size(Polynomial.variable(self._quotients[key]))
        return size

    def _note_partition(self, whole: Polynomial, count: int) -> None:
        """The lengths of `x[0::k]` to `x[k - 1::k]` add up to that of `x`: so do `(n + i) // k` for all `i < k`."""
        keys = [(whole + _expr(k), _expr(count)) for k in range(count)] if count <= len(self._quotients) else []
        if keys and all(key in self._quotients for key in keys):
            self._partitions.append((Polynomial(((self._quotients[key],), 1) for key in keys), whole))

    def _form(self, expr: Polynomial, which: int) -> Form:
        products = []
        for term, coefficient in expr.terms.items():
            forms = [self.variables[number].forms[which] for number in term] or [Form(_expr(1))]
            product = functools.reduce(Polynomial.__mul__, [form.numerator for form in forms])
            products.append((product, coefficient, math.prod([form.denominator for form in forms])))
        common = math.lcm(*[denominator for *_, denominator in products])
        terms = [(term, a * b * (common // below)) for each, b, below in products for term, a in each.terms.items()]
        return Form(Polynomial(terms), common)

    def bounds(self, expr: Polynomial) -> tuple[int, int]:
        """Each quotient is taken once as a number in its range, and once as its numerator less a remainder."""
        if (varying := expr - _expr(expr.constant)) not in self._bounds:
            has_quotients = any(self.variables[number].parts for number in expr.variables)
            lows, highs = zip(*(self._interval(self._form(varying, k)) for k in range(1 + has_quotients)), strict=True)
            self._bounds[varying] = max(lows), min(highs)
        low, high = self._bounds[varying]
        return low + expr.constant, high + expr.constant

    def _interval(self, form: Form) -> tuple[int, int]:
        """Measured from the low ends of the ranges, the terms of `m * n - m` no longer work against each other."""
        low = high = form.numerator.constant
        for term, reach in form.numerator.terms.items():
            for number in term:
                reach *= self._spans[number]
            if term:
                low, high = (low + reach, high) if reach < 0 else (low, high + reach)
        return -(-low // form.denominator), high // form.denominator

    # Questions

    def assume(self, size: Size, relation: Relation, location: Location | None = None) -> None:
        self.guards.setdefault((id(size), relation), Guard(size, relation, location))

    def _guard(self, size: Size, relation: Relation) -> None:
        self.assume(size, relation, user_location())

    def decide(self, size: Extent) -> bool:
        """Whether `size >= 0`."""
        if lower_bound(size) >= 0 or upper_bound(size) < 0:
            return lower_bound(size) >= 0
        self._guard(size if size.example >= 0 else -size - 1, ">=")
        return bool(size.example >= 0)

    def fits_kernels(self, size: Extent) -> bool:
        """Whether it is within the 64 bits that kernels compute in."""
        return magnitude(size) <= _LARGEST or (self.decide(_LARGEST - size) and self.decide(_LARGEST + size))

    def is_zero(self, size: Extent) -> bool:
        if type(size) is not Size:
            return bool(size == 0)
        constant = size.expr.constant
        if lower_bound(size) > 0 or upper_bound(size) < 0 or constant % gcd(size - constant):
            return False
        self._guard(size, "!=" if size.example else "==")
        return not size.example

    def fix(self, size: Size) -> int:
        if self.tracing and not self.quiet and (id(size - size.example), "==") not in self.guards:
            message = f"this needs a dynamic size as a Python number, here {size.example}; each value compiles anew"
            warnings.warn_explicit(message, RuntimeWarning, *(user_location() or ("flydsl", 0)))
        self._guard(size - size.example, "==")
        return size.example
