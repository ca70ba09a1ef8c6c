"""An online softmax that moves its peaks only when it must, so that most steps rescale nothing. It is for AMD."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.attention.rows import Rows, Strip, scale_and_shift
from flydsl.blocks.memory.access import Value, join
from flydsl.blocks.reduce.rescaling import rescaling

_HEADROOM = 8  # weights stay below 2 to this power, which float16 holds
_PACKED = 2  # the floats that one instruction adds


class LazySoftmax:
    """Keeps the peaks and totals of `rows`. `shrink(row, factor)` scales a row's sums.

    A row's peak is one of its scores, and no score so far is much above it. Any such peak gives the same softmax.
    """

    def __init__(self, rows: Rows, shrink: Callable[[int, Value], None]) -> None:
        self.rows, self.shrink, self.exponent = rows, shrink, (rows.rule.gain or 1) * math.log2(math.e)
        self.scales, self.shifts = (fx.make_rmem_tensor(len(rows.spots), fx.Float32) for _ in range(2))
        self.totals = [fx.make_rmem_tensor(_PACKED, fx.Float32) for _ in rows.spots]
        self.scales.fill(self.exponent)
        self.highest = rows.row_maxima  # what `follow` wants each row's new scores compared with
        if rows.rule.is_exact:
            self.highest = fx.make_rmem_tensor(len(rows.spots), fx.Float32)
            self.highest.fill(-math.inf)
        for registers in (self.shifts, *self.totals):
            registers.fill(0)

    def follow(self, tops: Strip) -> None:
        """Takes the thread's largest new score of each row, once all earlier weights have been added up."""
        room = _HEADROOM / self.exponent
        for row, top in enumerate(tops if self.rows.rule.is_exact else ()):
            self.highest[row] = top
        is_above = reduce(or_, (top > self.rows.row_maxima[row] + room for row, top in enumerate(tops)))
        fx.branch(fx.rocdl.ballot(fx.Int64, is_above) != 0, lambda: self._raise_maxima(tops))

    def _raise_maxima(self, tops: Strip) -> None:
        rows = self.rows
        for row, top in enumerate(tops):
            before = rows.row_maxima[row]
            row_max = fx.maxnumf(before, rows.fragment_rows.reduce(top, fx.maxnumf))
            factor = rescaling(before, row_max, self.exponent)
            self.scales[row], self.shifts[row] = scale_and_shift(row_max, self.exponent)
            rows.row_maxima[row] = row_max
            self.totals[row].store(self.totals[row].load() * factor)
            self.shrink(row, factor)

    def exponents(self, row: int, scores: Value) -> Value:
        """A score's weight is 2 to this power."""
        return fx.fma(scores, self.scales[row], self.shifts[row])

    def count(self, row: int, weights: Value) -> None:
        """Adds them to the row's total."""
        pairs = (weights[k : k + _PACKED] for k in range(0, len(weights), _PACKED))
        self.totals[row].store(sum(pairs, self.totals[row].load()))

    def finish(self) -> None:
        if self.rows.rule.is_exact:
            self._raise_maxima([self.highest[row] for row in range(len(self.totals))])
        for row, registers in enumerate(self.totals):
            self.rows.totals[row] = registers.load().reduce("add")


def narrowed(weights: Value, dtype: Any) -> Value:
    """Before gfx950, rounding to bfloat16 takes five instructions, most of them for ties and NaN.

    Here a tie may round up, and a NaN may be lost, since it has already spoiled its row's total.
    """
    if dtype is not fx.BFloat16 or fx.current_target().isa == "gfx950":
        return weights.to(dtype)
    halves = [((weight.bitcast(fx.Uint32) + fx.Uint32(0x8000)) >> 16).to(fx.Uint16) for weight in weights]
    return join([join(halves[k : k + 2]).bitcast(fx.Int32)[0] for k in range(0, len(halves), 2)]).bitcast(dtype)
