"""The worst error of each function, in units in the last place of the exact result.

The bounds allow for hardware whose approximate instructions err as much as their manuals say. Float16 and BFloat16
compute in float32 and round once more, so they are within `NARROW_ULP_BOUND`. Functions not listed are exact.
"""

from __future__ import annotations

from typing import NamedTuple


class Bound(NamedTuple):
    float32: float
    float64: float
    flushes: bool = False  # a result that is subnormal in float32 may be zero


NARROW_ULP_BOUND = 0.501

ULP_BOUNDS = {
    "exp": Bound(3, 1, flushes=True),
    "exp2": Bound(2.5, 1, flushes=True),
    "expm1": Bound(2, 2.5),
    "log": Bound(2, 2),
    "log2": Bound(2, 2),
    "log10": Bound(2, 2),
    "log1p": Bound(2, 2.5),
    "sqrt": Bound(2, 0.5),
    "rsqrt": Bound(2, 1.5),
    "cbrt": Bound(1, 1),
    "reciprocal": Bound(1, 0.5),
    "quotient": Bound(1.5, 0.5),
    "powf": Bound(1.5, 1.5),
    "sin": Bound(2, 2),
    "cos": Bound(2, 2),
    "tan": Bound(3.5, 3.5),
    "asin": Bound(3, 3),
    "acos": Bound(2, 2),
    "atan": Bound(2.5, 2.5),
    "atan2": Bound(2.5, 2.5),
    "sinh": Bound(2.5, 2.5),
    "cosh": Bound(2, 2),
    "tanh": Bound(3, 2),
    "asinh": Bound(2.5, 3),
    "acosh": Bound(3, 3),
    "atanh": Bound(3, 3),
    "erf": Bound(2, 2),
    "erfc": Bound(3.5, 3),
}
