"""Products whose filters have *holes*: zeros that stand for no term, as those off a block diagonal do.

The matrix units multiply them like any zero, so an infinity or a NaN in the images would reach sums that it is no part
of. It also leaves no sum of its pixel finite. So a thread looks at one sum of each of its pixels, and only if one is
not finite does it compute its sums again, term by term.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import flydsl.expr as fx
from flydsl.blocks.matmul.terms import Cells, Fragment, T, Terms
from flydsl.blocks.memory.access import Value, element

_BITS = {8: fx.Uint8, 16: fx.Uint16, 32: fx.Uint32, 64: fx.Uint64}


@dataclass(frozen=True)
class Holes(Terms):
    """The filters are `a` if `in_a`, and else the `bs`. A hole is +0, and a filter's own zeros are -0."""

    in_a: bool = False

    def skipped(self, fragment: Fragment, cells: Cells, sums: T, arrange: Callable[[Cells], T]) -> T:
        """The `sums` without the holes' terms. `cells` reads them, and `arrange` gives other cells their form."""
        if self.in_a:
            vectors = [cells(0, j)[0] for j in range(len(fragment.cols))]
            witnesses = [element(vector, k) for vector in vectors for k in range(fragment.width)]
        else:
            witnesses = [element(cells(i, 0)[0], 0) for i in range(len(fragment.rows))]
        return self.unless_finite(witnesses, fragment, sums, arrange)

    def _add(self, total: Value, b: Value, a: Value) -> Value:
        weight = a if self.in_a else b
        is_term = weight.bitcast(_BITS[weight.dtype.width]) != 0
        return fx.where(is_term, total + b.to(self.dtype) * a.to(self.dtype), total)
