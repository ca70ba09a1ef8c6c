"""The bit layouts of floats, and rounding a Python number to one."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Literal

# How a format spends its codes on what is not a finite number:
#   "ieee": the top exponent holds the infinities and NaNs;  "fn": only all ones is NaN;
#   "fnuz": the code of -0 is the one NaN;  "finite": it has none, and saturates;
#   "power": an unsigned power of two, with no zero, in which all ones is NaN.
Specials = Literal["ieee", "fn", "fnuz", "finite", "power"]


@dataclass(frozen=True)
class Format:
    """`name` is NumPy's or ml_dtypes'."""

    name: str
    exponent: int
    mantissa: int
    bias: int
    specials: Specials = "ieee"

    @cached_property
    def bits(self) -> int:
        return self.exponent + self.mantissa + (self.specials != "power")

    @cached_property
    def sign_mask(self) -> int:
        return 1 << self.exponent + self.mantissa

    @cached_property
    def exponent_mask(self) -> int:
        return self.sign_mask - (1 << self.mantissa)

    @cached_property
    def mantissa_mask(self) -> int:
        return (1 << self.mantissa) - 1

    @cached_property
    def smallest_normal(self) -> float:
        return 2.0 ** ((self.specials != "power") - self.bias)

    @cached_property
    def largest_code(self) -> int:
        if self.specials == "ieee":
            return self.exponent_mask - 1
        return self.sign_mask - (2 if self.specials in ("fn", "power") else 1)

    @cached_property
    def largest(self) -> float:
        significand = self.largest_code & self.mantissa_mask | 1 << self.mantissa
        return math.ldexp(significand, (self.largest_code >> self.mantissa) - self.bias - self.mantissa)

    def round(self, number: int | float | Fraction) -> float:
        """The nearest value, in one rounding. Ties, overflow and NaN go as they do in ml_dtypes."""
        if number != number:
            return -math.copysign(0.0, number) if self.specials == "finite" else float(number)
        if self.specials == "power" and number <= 0:
            return math.nan
        if number == 0:
            return 0.0 if self.specials == "fnuz" else float(number)
        size = math.inf if abs(number) == math.inf else self._round_size(-number if number < 0 else number)
        if size > self.largest:
            size = {"ieee": math.inf, "finite": self.largest}.get(self.specials, math.nan)
        if size == 0 and self.specials == "fnuz":
            return 0.0
        return -size if number < 0 else size

    def _round_size(self, size: int | float | Fraction) -> float:
        if self.specials == "power":
            size = max(size, self.smallest_normal)
        numerator, denominator = size.as_integer_ratio()
        exponent = numerator.bit_length() - denominator.bit_length()  # exact, as the latter is a power of two
        quantum = max(exponent, (self.specials != "power") - self.bias) - self.mantissa
        numerator, denominator = numerator << max(-quantum, 0), denominator << max(quantum, 0)
        steps, rest = divmod(numerator, denominator)
        steps += 2 * rest + (steps & 1) > denominator
        return math.inf if steps.bit_length() + quantum > 1024 else math.ldexp(steps, quantum)


FLOAT16 = Format("float16", 5, 10, 15)
BFLOAT16 = Format("bfloat16", 8, 7, 127)
FLOAT32 = Format("float32", 8, 23, 127)
FLOAT64 = Format("float64", 11, 52, 1023)

_ALL = (
    FLOAT16,
    BFLOAT16,
    FLOAT32,
    FLOAT64,
    Format("float8_e4m3", 4, 3, 7),
    Format("float8_e4m3fn", 4, 3, 7, "fn"),
    Format("float8_e4m3fnuz", 4, 3, 8, "fnuz"),
    Format("float8_e4m3b11fnuz", 4, 3, 11, "fnuz"),
    Format("float8_e5m2", 5, 2, 15),
    Format("float8_e5m2fnuz", 5, 2, 16, "fnuz"),
    Format("float8_e8m0fnu", 8, 0, 127, "power"),
    Format("float6_e2m3fn", 2, 3, 1, "finite"),
    Format("float6_e3m2fn", 3, 2, 3, "finite"),
    Format("float4_e2m1fn", 2, 1, 1, "finite"),
)
FORMATS = {format.name: format for format in _ALL}
