"""Which matrices TMA can read and write, and how to describe them to it."""

from __future__ import annotations

from typing import NamedTuple

from flydsl.schedule.buffers import Buffer
from flydsl.schedule.dot.problem import Operand, Problem
from flydsl.schedule.dot.split import SPLIT
from flydsl.schedule.index import Index, Variable, variable
from flydsl.schedule.region import Store
from flydsl.schedule.scalar import BATCH, COL, ROW, K, M

ALIGNMENT = 16
MAX_OUTER = 3
MAX_EXTENT = (1 << 31) - (1 << 16)  # coordinates are signed, and tiles reach past the end
MAX_STRIDE_BYTES = 1 << 40


class TmaView(NamedTuple):
    """A tensor of (outer modes..., rows, columns), `start` elements from the buffer's element 0.

    `outer` has the coordinates of the outer modes, and `contiguous` is 0 or 1 for rows or columns.
    """

    buffer: Buffer
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    outer: tuple[Index, ...]
    contiguous: int


def _view(buffer: Buffer, offset: Index, extents: dict[str, int]) -> TmaView | None:
    """`extents` names the variables of the rows and of the columns."""
    inner = {a.name: scale for a, scale in offset.terms if isinstance(a, Variable) and a.name in extents}
    rest = [(a, scale) for a, scale in offset.terms if not (isinstance(a, Variable) and a.name in extents)]
    outer = tuple(Index(((atom, 1),)) for atom, _ in rest)
    if len(outer) > MAX_OUTER or any(v.name not in (BATCH, SPLIT) for index in outer for v in index.variables):
        return None
    shape = (*(index.bounds[1] + 1 for index in outer), *extents.values())
    strides = [*(scale for _, scale in rest), *(inner.get(name, 0) for name in extents)]
    units = [mode for mode in (-1, -2) if strides[mode] == 1] or [mode for mode in (-1, -2) if shape[mode] == 1]
    if not units or max(shape) > MAX_EXTENT:
        return None
    size, start, fastest = buffer.dtype.itemsize, offset.constant - buffer.origin, len(shape) + units[0]
    gaps = [stride * size for mode, stride in enumerate(strides) if mode != fastest and shape[mode] > 1]
    if any(n % ALIGNMENT for n in (buffer.alignment, start * size, *gaps)):
        return None
    if not all(0 < gap < MAX_STRIDE_BYTES for gap in gaps):
        return None
    return TmaView(buffer, start, shape, tuple(strides), outer, 2 + units[0])


def operand_view(operand: Operand) -> TmaView | None:
    """`wgmma` transposes only 16-bit elements, so others must be contiguous along K."""
    if operand.direct is None:
        return None
    view = _view(operand.direct.buffer, operand.loads[0].offset, {operand.row: operand.rows, K: operand.cols})
    return view if view and (view.contiguous or operand.dtype.bits == 16) else None


def store_view(problem: Problem, store: Store) -> TmaView | None:
    """For a store of every element, in rows of whole 16-byte pieces."""
    dtype = store.buffer.dtype
    if store.placement != "element" or dtype.kind == "bool" or problem.n * dtype.itemsize % ALIGNMENT:
        return None
    row = variable(BATCH, problem.batch) * problem.m + variable(M, problem.m)
    offset = store.offset.substitute(lambda v: row if v.name == ROW else None)
    view = _view(store.buffer, offset, {M: problem.m, COL: problem.n})
    return view if view and view.contiguous else None
