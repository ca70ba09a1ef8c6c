"""Dots that reuse too little to be worth tiles, written as the reductions or the elementwise sums that they are."""

from __future__ import annotations

from dataclasses import replace

from flydsl.dtypes import DType
from flydsl.schedule.fusion.splitting import fold, rewritten
from flydsl.schedule.ir.index import Index, variable
from flydsl.schedule.ir.region import IterationSpace, Region
from flydsl.schedule.ir.scalar import BATCH, COL, ROW, Apply, Expr, K, M, N, Product, Rewriter
from flydsl.schedule.plans.dot.problem import Problem
from flydsl.schedule.plans.dot.rewrites import cast, flattened, row_sum
from flydsl.sizes import is_dynamic

MAX_TERMS = 16  # that one thread unrolls
MAX_ELEMENTS = 256  # of one matrix of the result


def without_products(problem: Problem) -> Region | None:
    """An equal region for a matrix times a vector, or for a batch of tiny matrices. None for any other dot."""
    region, dtype = problem.region, problem.accumulator
    if region.reductions or region.column_reductions or any(store.valid for store in region.stores):
        return None
    if any(product.holes is not None for product in region.products):
        return None
    row, (_, m, _, terms) = variable(ROW, region.rows), problem.extents
    place = {BATCH: row // m, M: row % m, N: variable(COL, region.cols)}
    sums: dict[Expr, Expr] = {}
    if not is_dynamic(terms) and terms <= MAX_TERMS and min(problem.m * problem.n / MAX_ELEMENTS, problem.n) <= 1:
        rewriters = [Rewriter({}, place | {K: Index((), k)}) for k in range(terms)]
        for product in region.products:
            sums[product] = cast(
                fold("add", [_term(product, rewriter, dtype) for rewriter in rewriters]), product.dtype
            )
        return flattened(rewritten(region, region.space, Rewriter(sums)))
    if problem.n > 1:
        return None
    rewriter = Rewriter({}, place | {K: variable(COL, terms)})
    for product in region.products:
        sums[product] = cast(row_sum(_term(product, rewriter, dtype)), product.dtype)
    stores = rewritten(region, region.space, Rewriter(sums)).stores
    return Region(IterationSpace((region.rows, terms), (0,), (1,)), tuple(replace(s, placement="row") for s in stores))


def _term(product: Product, rewriter: Rewriter, dtype: DType) -> Expr:
    return Apply(dtype=dtype, operands=tuple(cast(rewriter.expr(x), dtype) for x in product.operands), function="mul")
