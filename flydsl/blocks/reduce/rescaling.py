"""The arithmetic of an online softmax, whose weights are 2 ** (`exponent` * (score - the row's maximum so far))."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce

import flydsl.expr as fx
from flydsl.blocks.memory.access import Value

Partial = tuple[Value, Value, Value]  # a vector of a row's weighted mean, its maximum, and the total of its weights


def shift_for(row_max: Value) -> Value:
    """What to subtract from the scores. A row that has only -inf so far then has weights of 0."""
    return fx.where(row_max == -math.inf, fx.Float32(0.0), row_max)


def rescaling(earlier: Value, row_max: Value, exponent: float = 1.0) -> Value:
    """What sums are multiplied by, when the maximum moves from `earlier` to `row_max`."""
    return fx.exp2((earlier - shift_for(row_max)) * exponent)


def normalised(sums: Value, total: Value) -> Value:
    """A row without weights gives zeros."""
    return sums * fx.where(total == 0, 0.0, fx.reciprocal(total))


def merge_softmaxes(parts: Sequence[Partial], exponent: float = 1.0) -> Partial:
    """Of one row's disjoint sets of columns. A NaN passes through the totals."""
    row_max = reduce(fx.maxnumf, (part[1] for part in parts))
    weights = [rescaling(own, row_max, exponent) * total for _, own, total in parts]
    total = reduce(operator.add, weights)
    sums = reduce(operator.add, (part[0] * weight for part, weight in zip(parts, weights, strict=True)))
    return normalised(sums, total), row_max, total
