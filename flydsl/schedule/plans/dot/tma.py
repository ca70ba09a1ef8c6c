"""Which matrices TMA can read and write, and how to describe them to it."""

from __future__ import annotations

import functools
from typing import NamedTuple

from flydsl.dtypes import DType
from flydsl.isa.nvidia_tensor_map import IM2COL_BITS, MAX_TRAVERSAL_STRIDE
from flydsl.schedule.fusion.splitting import SPLIT
from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.ir.images import Images, WindowLoad
from flydsl.schedule.ir.index import Division, Index, Variable, variable
from flydsl.schedule.ir.region import Store
from flydsl.schedule.ir.scalar import BATCH, COL, ROW, K, Load, M, N
from flydsl.schedule.plans.dot.problem import Along, Operand, Problem, Strided
from flydsl.schedule.plans.rows.geometry import ceil_div
from flydsl.sizes import Extent, gcd, lower_bound, provably_le, same, upper_bound

ALIGNMENT = 16
MAX_OUTER = 3
MIN_ROW_BYTES = 64
MAX_EXTENT = (1 << 31) - (1 << 16)  # coordinates are signed, and tiles reach past the end
MAX_STRIDE_BYTES = 1 << 40
MAX_PIXELS = 1 << 30


class TmaView(NamedTuple):
    """A tensor of (outer modes..., rows, columns), `start` elements from the buffer's element 0.

    `outer` has the coordinates of the outer modes, and `contiguous` is 0 or 1 for rows or columns. If the rows or
    the columns are folded into outer modes, `inner` has the coordinates of the last two.
    """

    buffer: Buffer
    start: Extent
    shape: tuple[Extent, ...]
    strides: tuple[Extent, ...]
    outer: tuple[Index, ...]
    contiguous: int
    inner: tuple[Index, ...] = ()


def _view(buffer: Buffer, offset: Index, extents: dict[str, Extent], *folded: str) -> TmaView | None:
    """`extents` names the variables of the rows and of the columns. Outer modes may use the `folded` ones."""
    inner = {a.name: scale for a, scale in offset.terms if isinstance(a, Variable) and a.name in extents}
    rest = [(a, scale) for a, scale in offset.terms if not (isinstance(a, Variable) and a.name in extents)]
    outer = tuple(Index(((atom, 1),)) for atom, _ in rest)
    if len(outer) > MAX_OUTER or any(v.name not in (BATCH, SPLIT, *folded) for index in outer for v in index.variables):
        return None
    shape = (*(index.bounds[1] + 1 for index in outer), *extents.values())
    strides = [*(scale for _, scale in rest), *(inner.get(name, 0) for name in extents)]
    units = [mode for mode in (-1, -2) if strides[mode] == 1] or [mode for mode in (-1, -2) if shape[mode] == 1]
    if not units or max(map(upper_bound, shape)) > MAX_EXTENT or min(map(lower_bound, shape)) < 1:
        return None
    size, start, fastest = buffer.dtype.itemsize, offset.constant - buffer.origin, len(shape) + units[0]
    gaps = [stride * size for mode, stride in enumerate(strides) if mode != fastest and upper_bound(shape[mode]) > 1]
    if gcd(buffer.alignment, start * size, *gaps) % ALIGNMENT:
        return None
    if not all(lower_bound(gap) > 0 and upper_bound(gap) < MAX_STRIDE_BYTES for gap in gaps):
        return None
    return TmaView(buffer, start, shape, tuple(strides), outer, 2 + units[0])


def _rows_in_memory(operand: Operand, memory: Strided) -> Extent:
    """With the spare rows of a convolution's filters, which TMA reads faster than it would fill in zeros."""
    buffer = memory.buffer
    if buffer.role != "temporary" or len(buffer.shape) != 3 or operand.row != N or memory.start.constant:
        return operand.rows
    is_part = same(memory.strides, buffer.strides[1:]) and memory.batch_stride in (0, buffer.strides[0])
    return buffer.shape[1] if is_part and provably_le(operand.rows, buffer.shape[1]) else operand.rows


def operand_view(operand: Operand) -> TmaView | None:
    """`wgmma` transposes only 16-bit elements, so others must be contiguous along K."""
    if operand.direct is None:
        return None
    extents = {operand.row: _rows_in_memory(operand, operand.direct), K: operand.cols}
    view = _view(operand.direct.buffer, operand.loads[0].offset, extents)
    return view if view and (view.contiguous or operand.dtype.bits == 16) else None


@functools.lru_cache(maxsize=8)
def window_load(operand: Operand) -> WindowLoad | None:
    """The operand's load, if it is made of windows that TMA's im2col mode can fetch."""
    load = operand.expr
    if not isinstance(load, WindowLoad) or operand_view(operand) or len(load.images.positions) not in IM2COL_BITS:
        return None
    images, window, size = load.images, load.images.window, load.dtype.itemsize
    channels, reach = images.shape[-1] // images.groups, 1 << IM2COL_BITS[len(window.taps)] - 1
    corners = (*window_walk(images)["lower"], *window_walk(images)["upper"])
    fits = all(-reach <= corner < reach for corner in corners) and max(window.spans) <= 2 * reach
    if (
        not fits
        or max(window.stride) > MAX_TRAVERSAL_STRIDE
        or max(map(upper_bound, (operand.rows, operand.cols))) > MAX_PIXELS
    ):
        return None
    gaps = [stride * size for stride, n in zip(images.strides[:-1], images.shape, strict=False) if upper_bound(n) > 1]
    alignment = gcd(load.buffer.alignment, (images.start - load.buffer.origin) * size, images.depth * size, *gaps)
    if alignment % ALIGNMENT or not all(lower_bound(gap) > 0 and upper_bound(gap) < MAX_STRIDE_BYTES for gap in gaps):
        return None
    ends_well = images.groups == 1 or channels == images.depth or images.loose
    is_dense = (images.strides[-1] == 1 or images.shape[-1] == 1) and ends_well
    return load if is_dense and (load.pixel != K or size == 2) else None


def window_walk(images: Images) -> dict[str, tuple[int, ...]]:
    """The keywords of `fx.nvvm.make_im2col_atom`."""
    window = images.window
    upper = tuple(after - span + 1 for after, span in zip(window.after, window.spans, strict=True))
    return {"lower": tuple(-before for before in window.before), "upper": upper, "strides": window.stride}


def row_start(problem: Problem, dtype: DType, offset: Index) -> Index | None:
    """Where each row starts, if `offset` is that of each element of the result and its rows are long and contiguous."""
    start = offset - variable(COL, problem.extents.n)
    is_wide = dtype.kind != "bool" and dtype.bits >= 8 and problem.n * dtype.itemsize >= MIN_ROW_BYTES
    return start if is_wide and not any(v.name == COL or v.source for v in start.variables) else None


def shifted_start(problem: Problem, store: Store) -> Index | None:
    """The `row_start` of a store that TMA cannot write."""
    is_other = store.placement != "element" or store.valid or store_view(problem, store)
    return None if is_other else row_start(problem, store.buffer.dtype, store.offset)


class StoredVectors(NamedTuple):
    """The fields of `blocks.matmul.Vectors`."""

    along: Along
    width: int
    woven: int = 1


def stored_vectors(problem: Problem, store: Store) -> StoredVectors | None:
    """For a convolution's 16-bit store that has no plain rows: how its elements lie side by side, if they do."""
    is_plain = store_view(problem, store) or shifted_start(problem, store) is not None
    if store.placement != "element" or store.buffer.dtype.bits != 16 or is_plain or not problem.is_convolution:
        return None
    _, m, n, _ = problem.extents
    offset = store.offset.substitute(lambda v: problem.row if v.name == ROW else None)

    def has_vectors(name: str, extent: Extent, width: int) -> bool:
        element = variable("element", width)
        vectors = variable(name, ceil_div(extent, width)) * width + element
        start = offset.substitute(lambda v: vectors if v.name == name else None) - element
        return all(v.name != "element" for v in start.variables) and start.multiple_of % width == 0

    found = [StoredVectors("cols", width) for width in (8, 4) if has_vectors(COL, n, width)]
    found += [StoredVectors("rows", width) for width in (8, 4, 2) if has_vectors(M, m, width)]
    if offset.step(M) == 1:
        found.append(StoredVectors("rows", 1))
    elif (offset.step(M), offset.step(COL)) == (2, 1) and not has_vectors(COL, n, 2):
        found.append(StoredVectors("rows", 1, woven=2))
    return next(iter(found), None)


def store_view(problem: Problem, store: Store) -> TmaView | None:
    """For a store of every element, in rows of whole 16-byte pieces."""
    if store.placement != "element" or store.valid or gcd(problem.extents.n) * store.buffer.dtype.itemsize % ALIGNMENT:
        return None
    return _result_view(problem, store.buffer, store.offset)


def input_views(problem: Problem) -> dict[Load, TmaView]:
    """For those of the epilogue's whole inputs that TMA can read."""
    return {load: view for load in problem.plain_inputs if (view := _result_view(problem, load.buffer, load.offset))}


def _result_view(problem: Problem, buffer: Buffer, offset: Index) -> TmaView | None:
    _, m, n, _ = problem.extents
    view = _view(buffer, offset.substitute(lambda v: problem.row if v.name == ROW else None), {M: m, COL: n})
    return view if view and view.contiguous and buffer.dtype.kind != "bool" and buffer.dtype.bits >= 8 else None


def folded_view(problem: Problem, buffer: Buffer, offset: Index, box: tuple[int, int]) -> TmaView | None:
    """For a matrix whose rows or columns start again after whole boxes, as heads and their tables of positions do."""
    offset, inner, extents = offset.substitute(lambda v: problem.row if v.name == ROW else None), [], {}
    for name, extent, size in zip((M, COL), problem.extents[1:3], box, strict=True):
        whole = variable(name, extent)
        terms = [
            (atom, scale) for atom, scale in offset.terms if name in (v.name for v in Index(((atom, 1),)).variables)
        ]
        cuts = [atom for atom, _ in terms if not isinstance(atom, Variable)]
        if not all(isinstance(a, Division) and a.operand == whole and gcd(a.divisor) % size == 0 for a in cuts):
            return None
        fast = [(atom, scale) for atom, scale in terms if getattr(atom, "remainder", True)]
        if len(fast) != 1:
            return None
        inner.append(Index(((fast[0][0], 1),)))
        extents[f"inner_{name}"] = inner[-1].bounds[1] + 1
        offset += (variable(f"inner_{name}", extents[f"inner_{name}"]) - inner[-1]) * fast[0][1]
    size = buffer.dtype.itemsize
    if buffer.dtype.kind == "bool" or buffer.dtype.bits < 8 or gcd(extents[f"inner_{COL}"]) * size % ALIGNMENT:
        return None
    view = _view(buffer, offset, extents, M, COL)
    return view._replace(inner=tuple(inner)) if view and view.contiguous else None
