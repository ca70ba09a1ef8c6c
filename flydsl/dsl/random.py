"""Random numbers that depend only on a seed and an offset: Philox 4x32, keyed and scaled as in Triton."""

from __future__ import annotations

import math
from typing import Any

from flydsl.dsl import arith, arithmetic
from flydsl.dsl.math.functions import cos, log, sin, sqrt
from flydsl.dsl.numeric import Float32, Int32, Uint32, Uint64
from flydsl.errors import ArgumentError
from flydsl.philox import ROUNDS, philox

_BELOW_ONE = (1 - 2**-24) / 2**31  # the largest scale under which 2**31 - 1 does not round to 1
_LEAST_UNIFORM = 1e-7  # keeps the logarithm finite


def _halves(wide: Any) -> tuple[Any, Any]:
    return wide.to(Uint32), (wide >> 32).to(Uint32)


def _integer(value: Any, argument: str) -> Any:
    operand = arithmetic.as_operand(value, argument)
    if operand.dtype.is_float or operand.dtype.width > 64:
        raise ArgumentError(f"{argument}: expected an integer of up to 64 bits, got {value!r}")
    return operand


def randint4x(seed: Any, offset: Any, n_rounds: int = ROUNDS) -> tuple[Any, ...]:
    """Four `Uint32`s. `offset` may be a vector."""
    offset = _integer(offset, "offset")
    low, high = _halves((offset if offset.dtype.width > 32 else offset.to(Uint32)).to(Uint64))
    key = _halves(_integer(seed, "seed").to(Uint64))
    words = philox(
        [low, high, Uint32(0), Uint32(0)], key, lambda x, factor: _halves(x.to(Uint64) * factor), n_rounds, Uint32
    )
    return tuple(words)


def rand4x(seed: Any, offset: Any, n_rounds: int = ROUNDS) -> tuple[Any, ...]:
    """Four `Float32`s, uniform in [0, 1)."""
    signed = (word.to(Int32) for word in randint4x(seed, offset, n_rounds))
    return tuple((word ^ word >> 31).to(Float32) * _BELOW_ONE for word in signed)


def randn4x(seed: Any, offset: Any, n_rounds: int = ROUNDS) -> tuple[Any, ...]:
    """Four standard normal `Float32`s, by the Box-Muller transform."""
    uniform, normal = rand4x(seed, offset, n_rounds), []
    for size, turn in uniform[:2], uniform[2:]:
        radius, angle = sqrt(-2.0 * log(arith.max(size, _LEAST_UNIFORM))), math.tau * turn
        normal += [radius * cos(angle), radius * sin(angle)]
    return tuple(normal)


def randint(seed: Any, offset: Any, n_rounds: int = ROUNDS) -> Any:
    return randint4x(seed, offset, n_rounds)[0]


def rand(seed: Any, offset: Any, n_rounds: int = ROUNDS) -> Any:
    return rand4x(seed, offset, n_rounds)[0]


def randn(seed: Any, offset: Any, n_rounds: int = ROUNDS) -> Any:
    return randn4x(seed, offset, n_rounds)[0]
