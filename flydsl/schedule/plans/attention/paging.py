"""Keys and values that are gathered from a cache in whole pages, which TMA can fetch one by one."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from flydsl.schedule.ir.index import Division, Index, Variable, variable
from flydsl.schedule.ir.scalar import Checked, Load, in_order
from flydsl.schedule.plans.attention.exprs import FEATURE, OTHER
from flydsl.schedule.plans.dot.problem import Operand
from flydsl.schedule.plans.dot.split import SPLIT
from flydsl.sizes import is_dynamic

_FEWEST_ROWS = 16  # of one fetch


class Paging(NamedTuple):
    """Each `size` other rows lie together, in the `page` that is computed from any of them."""

    page: Checked
    size: int


def paged(x: Operand) -> tuple[Paging, Operand] | None:
    """With one page as a plain matrix, whose number is the variable `SPLIT`."""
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
    if not any(isinstance(atom, Variable) and atom.source for atom, _ in offset.terms):
        return None
    offset = offset.substitute(lambda v: variable(SPLIT, v.extent) if v.source else None)
    return Paging(page, size), Operand(replace(load, indices=(offset,)), OTHER, size, x.cols)
