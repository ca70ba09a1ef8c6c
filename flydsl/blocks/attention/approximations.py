"""Functions for weights that are rounded to 16 bits, which spare the special-function units."""

from __future__ import annotations

import flydsl.expr as fx
from flydsl.blocks.memory.access import Value

_FIRST_GUESS = 0x7EF311C7  # less a float's bits, those of its reciprocal to within 5.1%
_LARGEST = 2.0**125


def reciprocal_from_one(x: Value) -> Value:
    """For x >= 1, with a relative error under 2^-12. It is never below 2^-125.

    Hopper runs eight FMAs in the time of one reciprocal, and a sigmoid has an exponential for those units already.
    """
    x = fx.min(x, _LARGEST)
    guess = (_FIRST_GUESS - x.bitcast(fx.Int32)).bitcast(fx.Float32)
    error = fx.fma(-x, guess, 1.0)
    return fx.fma(guess, fx.fma(error, error, error), guess)
