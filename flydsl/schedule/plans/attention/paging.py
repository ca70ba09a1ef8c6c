"""Keys and values that are gathered from a cache in whole pages, which TMA can fetch one by one."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from flydsl.schedule.fusion.splitting import SPLIT
from flydsl.schedule.ir.index import Division, Index, Variable, variable
from flydsl.schedule.ir.scalar import Checked, Load, in_order
from flydsl.schedule.plans.attention.exprs import FEATURE, OTHER
from flydsl.schedule.plans.dot.problem import Operand
from flydsl.schedule.plans.dot.tma import ALIGNMENT, MAX_OUTER, MAX_STRIDE_BYTES, TmaView
from flydsl.sizes import Extent, gcd, is_dynamic, lower_bound, upper_bound

_FEWEST_ROWS = 16  # of one fetch


class Paging(NamedTuple):
    """Each `size` other rows lie together, in the `page` that is computed from any of them."""

    page: Checked
    size: int
    stride: Extent  # between pages


def paged(x: Operand) -> tuple[Paging, Operand] | None:
    """With the first page as a plain matrix."""
    if not isinstance(load := x.expr, Load) or x.row != OTHER or load.guards or len(load.inputs) != 1:
        return None
    (page,), other = load.inputs, variable(OTHER, x.rows)
    sizes = [a.divisor for a, _ in load.offset.terms if isinstance(a, Division) and a.remainder and a.operand == other]
    if not isinstance(page, Checked) or len(sizes) != 1 or is_dynamic(sizes[0]) or sizes[0] % _FEWEST_ROWS:
        return None
    (size,), row = sizes, variable(OTHER, sizes[0])

    def in_page(index: Index) -> Index:
        first = variable("page", -(-x.rows // size)) * size
        return index.substitute(lambda v: first + row if v.name == OTHER else None)

    moving = {v.name for e in in_order([page]) for index in e.indices for v in in_page(index).variables}
    offset = in_page(load.offset)
    if moving & {OTHER, FEATURE} or any(v.name == "page" for v in offset.variables):
        return None
    stride = next((scale for atom, scale in offset.terms if isinstance(atom, Variable) and atom.source), None)
    within = Index(
        tuple(term for term in offset.terms if not isinstance(term[0], Variable) or not term[0].source), offset.constant
    )
    if stride is None or any(v.source for v in within.variables):
        return None
    return Paging(page, size, stride), Operand(replace(load, indices=(within,)), OTHER, size, x.cols)


def with_pages(view: TmaView, paging: Paging) -> TmaView | None:
    """The view of one page as that of them all, whose number is the variable `SPLIT`."""
    gap, count = paging.stride * view.buffer.dtype.itemsize, paging.page.extent
    if (
        len(view.outer) >= MAX_OUTER
        or gcd(gap) % ALIGNMENT
        or not 0 < lower_bound(gap) <= upper_bound(gap) < MAX_STRIDE_BYTES
    ):
        return None
    outer = (variable(SPLIT, max(upper_bound(count), 2)), *view.outer)
    return view._replace(shape=(count, *view.shape), strides=(paging.stride, *view.strides), outer=outer)
