"""Extents that are only known at run time, and the questions that the compiler asks of ints and of those alike."""

from flydsl.sizes.queries import (
    at,
    common_factor,
    domain_of,
    example,
    gcd,
    is_dynamic,
    lower_bound,
    magnitude,
    provably_le,
    same,
    symbols_in,
    upper_bound,
)
from flydsl.sizes.size import Extent, Real, Size

__all__ = [
    "Extent",
    "Real",
    "Size",
    "at",
    "common_factor",
    "domain_of",
    "example",
    "gcd",
    "is_dynamic",
    "lower_bound",
    "magnitude",
    "provably_le",
    "same",
    "symbols_in",
    "upper_bound",
]
