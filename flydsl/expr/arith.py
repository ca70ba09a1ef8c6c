"""Arithmetic that has no operator."""

from flydsl.compat.arith import ArithValue, cmpf, cmpi, constant_vector, divf, index_cast, mulf, subf
from flydsl.compat.lazy import names_from
from flydsl.dsl.arith import (
    addf,
    ceildiv,
    max,
    maximumf,
    maxnumf,
    min,
    minimumf,
    minnumf,
    shrui,
    truncdiv,
    truncrem,
)
from flydsl.dsl.arithmetic import where
from flydsl.dsl.fastmath import FastMathFlags, RoundingMode, fastmath

__all__ = [
    "ArithValue",
    "FastMathFlags",
    "RoundingMode",
    "addf",
    "ceildiv",
    "cmpf",
    "cmpi",
    "constant_vector",
    "divf",
    "fastmath",
    "index_cast",
    "max",
    "maximumf",
    "maxnumf",
    "min",
    "minimumf",
    "minnumf",
    "mulf",
    "shrui",
    "subf",
    "truncdiv",
    "truncrem",
    "where",
]

# `select`, `constant`, and the rest of MLIR's `arith` dialect.
__getattr__ = names_from(__name__, "flydsl.compat.raw.arith", "flydsl._mlir.dialects.arith")
