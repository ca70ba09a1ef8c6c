"""`Size`, an integer that is only known at run time, and `Real`, a float that is computed from such integers.

Code that was written for ints stays right on them. A question that the ranges do not settle is answered for the example
that is being compiled, and the answer becomes a guard of the program; `int(size)` fixes the size in the same way.

Equality is the exception. Once tracing has ended, `==` and `bool` mean "equal for all sizes" and "not always zero", so
that a compiler which tests for a special case takes the general one.
"""

from __future__ import annotations

import math
import numbers
import operator
import sys
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flydsl.sizes.domain import Domain
    from flydsl.sizes.polynomial import Polynomial

Extent = Any  # an int or a Size
_OWN_MODULES = ("flydsl.graph", "flydsl.sizes", "flydsl.torch")


def _real(function: Callable[[Any, Any], Any]) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    def apply(a: Any, b: Any) -> Any:
        return Real(function, a, b) if all(isinstance(x, numbers.Real | _Symbolic) for x in (a, b)) else NotImplemented

    return apply, lambda self, other: apply(other, self)


def _integer(name: str) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    otherwise = _real(getattr(operator, name))[0]

    def apply(size: Size, a: Any, b: Any) -> Any:
        if type(a) in (Size, int) and type(b) in (Size, int):
            return size.domain.apply(name, a, b)
        if all(isinstance(x, Size | numbers.Integral) for x in (a, b)):
            return size.domain.apply(name, *(x if isinstance(x, Size) else int(x) for x in (a, b)))
        return otherwise(a, b)

    return lambda self, other: apply(self, self, other), lambda self, other: apply(self, other, self)


def _fixing(function: Any) -> Callable[..., Any]:
    return lambda self, *others: function(self.fixed(), *others)


class _Symbolic:
    __array_priority__ = 100.0  # so that NumPy's scalars leave arithmetic to us

    def fixed(self) -> Any:
        """The example's value, which the program is from now on limited to."""
        raise NotImplementedError

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        import numpy as np

        return np.array(self.fixed(), dtype)

    __int__, __float__, __round__ = map(_fixing, (int, float, round))
    __truediv__, __rtruediv__ = _real(operator.truediv)
    __pow__, __rpow__ = _real(operator.pow)


class Size(_Symbolic):
    """A polynomial in its domain's symbols and in floor quotients, which is `expr`.

    The domain makes one object for each, and gives an int for what is constant. It prints as Python.
    """

    def __init__(self, domain: Domain, expr: Polynomial, example: int) -> None:
        self.domain, self.expr, self.example = domain, expr, example

    @cached_property
    def _text(self) -> str:
        return self.domain.text(self.expr)

    def __repr__(self) -> str:
        return self._text

    def __format__(self, _: str) -> str:
        return self._text

    @cached_property
    def bounds(self) -> tuple[int, int]:
        return self.domain.bounds(self.expr)

    @cached_property
    def peak(self) -> int:
        """A bound on its magnitude, and on all that is divided in computing it."""
        parts = (part for number in self.expr.variables for part in self.domain.variables[number].parts)
        return max(*map(abs, self.bounds), *(part.peak if isinstance(part, Size) else abs(part) for part in parts))

    @cached_property
    def divisors(self) -> frozenset[int]:
        """The ints by which anything is divided in computing it."""
        quotients = [parts for number in self.expr.variables if (parts := self.domain.variables[number].parts)]
        inner = (part.divisors for parts in quotients for part in parts if isinstance(part, Size))
        return frozenset(divisor for _, divisor in quotients if isinstance(divisor, int)).union(*inner)

    @cached_property
    def multiple(self) -> int:
        """Every value is a multiple of this."""
        return math.gcd(*self.expr.terms.values())

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(name for number in self.expr.variables for name in self.domain.variables[number].names)

    @cached_property
    def _code(self) -> Any:
        return compile(self._text, "<size>", "eval")

    def at(self, values: Mapping[str, Extent]) -> Extent:
        """With these values for its symbols."""
        return eval(self._code, {"__builtins__": {}}, values)  # the text is the domain's own

    def fixed(self) -> int:
        return self.domain.fix(self)

    __add__, __radd__ = _integer("add")
    __sub__, __rsub__ = _integer("sub")
    __mul__, __rmul__ = _integer("mul")
    __floordiv__, __rfloordiv__ = _integer("floordiv")
    __mod__, __rmod__ = _integer("mod")
    __index__, bit_length = _fixing(int), _fixing(int.bit_length)
    __and__, __or__, __xor__ = map(_fixing, (operator.and_, operator.or_, operator.xor))
    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __hash__(self) -> int:
        # A miss in the user's set or dict would be an answer that no guard records.
        if self.domain.tracing and not sys._getframe(1).f_globals.get("__name__", "").startswith(_OWN_MODULES):
            return hash(self.fixed())
        return id(self) >> 4

    def __divmod__(self, other: Extent) -> tuple[Extent, Extent]:
        return self // other, self % other

    def __rdivmod__(self, other: Extent) -> tuple[Extent, Extent]:
        return other // self, other % self

    def __lshift__(self, count: int) -> Extent:
        return self * (1 << operator.index(count))

    def __rshift__(self, count: int) -> Extent:
        return self // (1 << operator.index(count))

    def __pow__(self, exponent: Any) -> Any:
        is_product = isinstance(exponent, int) and 0 <= exponent <= 8
        return math.prod([self] * exponent) if is_product else _Symbolic.__pow__(self, exponent)

    def __neg__(self) -> Extent:
        return self * -1

    def __abs__(self) -> Extent:
        return self if self >= 0 else -self

    def __pos__(self) -> Size:
        return self

    __floor__ = __ceil__ = __trunc__ = __pos__

    def _at_least(self, other: Any, sign: int, strictly: bool) -> Any:
        if isinstance(other, Size | numbers.Integral):
            return self.domain.decide((self - other) * sign - strictly)
        if not isinstance(other, numbers.Real):
            return NotImplemented
        bound = float(other) * sign
        if not math.isfinite(bound):
            return bound < 0
        return self.domain.decide(self * sign - (math.floor(bound) + 1 if strictly else math.ceil(bound)))

    def __ge__(self, other: Any) -> Any:
        return self._at_least(other, 1, False)

    def __gt__(self, other: Any) -> Any:
        return self._at_least(other, 1, True)

    def __le__(self, other: Any) -> Any:
        return self._at_least(other, -1, False)

    def __lt__(self, other: Any) -> Any:
        return self._at_least(other, -1, True)

    def __eq__(self, other: Any) -> Any:
        if isinstance(other, float) and other.is_integer():
            other = int(other)
        if not isinstance(other, Size | numbers.Integral):
            return NotImplemented
        if self is other or not self.domain.tracing or getattr(other, "domain", self.domain) is not self.domain:
            return self is other
        return self.domain.is_zero(self - other)

    def __bool__(self) -> bool:
        return not self.__eq__(0)


class Real(_Symbolic):
    """`function(left, right)`, put off. A graph computes it in float64, and takes it as it would a Python float."""

    def __init__(self, function: Callable[[Any, Any], Any], left: Any, right: Any) -> None:
        self.function, self.operands = function, (left, right)

    def __repr__(self) -> str:
        return f"{self.function.__name__}{self.operands}"

    def fixed(self) -> Any:
        return self.function(*(x.fixed() if isinstance(x, _Symbolic) else x for x in self.operands))

    __add__, __radd__ = _real(operator.add)
    __sub__, __rsub__ = _real(operator.sub)
    __mul__, __rmul__ = _real(operator.mul)
    __floordiv__, __rfloordiv__ = _real(operator.floordiv)
    __mod__, __rmod__ = _real(operator.mod)
    __lt__, __le__, __gt__, __ge__ = map(_fixing, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __bool__, __abs__, __floor__, __ceil__ = map(_fixing, (operator.eq, bool, abs, math.floor, math.ceil))
    __hash__ = _fixing(hash)

    def __neg__(self) -> Real:
        return Real(operator.mul, self, -1.0)
