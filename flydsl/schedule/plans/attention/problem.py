"""A region with attention, as the engines see it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from flydsl.dtypes import DType
from flydsl.graph.ir.attention_nodes import USUAL_FEATURES
from flydsl.schedule.ir.index import Index, Variable, unflatten, variable
from flydsl.schedule.ir.region import Region
from flydsl.schedule.ir.scalar import BATCH, Constant, Expr, Load, Rewriter, in_order
from flydsl.schedule.plans.attention.exprs import FEATURE, HEAD, OTHER, OWN, REPEAT, Space, Weighted
from flydsl.schedule.plans.attention.paging import paged, with_pages
from flydsl.schedule.plans.dot.problem import Operand, Strided
from flydsl.schedule.plans.dot.tma import TmaView, operand_view
from flydsl.schedule.plans.rows.geometry import ceil_div
from flydsl.sizes import Extent, gcd, lower_bound, upper_bound

_INNER = (OTHER, FEATURE)
_VECTOR_BYTES, _TILE_BYTES = 16, 1 << 30


def rows_in_memory(x: Operand, tile: int) -> Strided | None:
    """Where other rows lie, if buffers can hold them `tile` at a time. `start` is in the batch, head and repeat."""
    if not isinstance(load := x.expr, Load) or load.guards or load.inputs:
        return None
    inner = {atom: scale for atom, scale in load.offset.terms if isinstance(atom, Variable) and atom.name in _INNER}
    start = Index(tuple(term for term in load.offset.terms if term[0] not in inner), load.offset.constant)
    scales, size = {atom.name: scale for atom, scale in inner.items()}, x.dtype.itemsize
    memory = Strided(load.buffer, start, (scales.get(OTHER, 0), scales.get(FEATURE, 0)))
    is_plain = all(v.name in (BATCH, HEAD, REPEAT) for v in start.variables)
    is_aligned = gcd(memory.alignment("cols") or 1, x.cols * size) % _VECTOR_BYTES == 0
    is_near = lower_bound(memory.strides[0]) >= x.cols and tile * upper_bound(memory.strides[0]) * size < _TILE_BYTES
    return memory if is_plain and is_aligned and is_near else None


@dataclass(frozen=True, eq=False)
class Problem:
    """`own[k]` is multiplied by `others[paired[k]]`, and `sums[k]` adds up `others[summed[k]]`.

    If nothing is `summed`, the weights themselves are added up, over the repeats.
    """

    region: Region
    sums: tuple[Weighted, ...]
    own: tuple[Operand, ...]
    others: tuple[Operand, ...]
    paired: tuple[int, ...]
    summed: tuple[int, ...]

    @staticmethod
    def of(region: Region) -> Problem:
        sums = tuple(e for e in region.contractions if isinstance(e, Weighted))
        widest = max(sums, key=lambda e: len(e.depths))
        space, matrices, depths = widest.space, widest.operands[3 : 3 + 2 * len(widest.depths)], widest.depths
        own = tuple(Operand(x, OWN, space.rows, n) for x, n in zip(matrices[::2], depths, strict=True))
        others = list(zip(matrices[1::2], depths, strict=True))
        summed: list[int] = []
        for e in (e for e in sums if e.node.attrs.get("of") != "s"):
            matrix = (e.operands[2], region.cols)
            # In the forward pass values come a step later than their keys, so the two never share a tile.
            is_forward = e.node.op == "attention"
            shared = [k for k, other in enumerate(others) if other == matrix and not is_forward and k not in summed]
            summed.append(shared[0] if shared else len(others))
            others += [] if shared else [matrix]
        operands = tuple(Operand(x, OTHER, space.others, n) for x, n in others)
        return Problem(region, sums, own, operands, tuple(range(len(own))), tuple(summed))

    @property
    def space(self) -> Space:
        return self.sums[0].space

    @property
    def dtype(self) -> DType:
        return self.own[0].dtype

    @property
    def gain(self) -> float | None:
        return self.sums[0].gain

    @property
    def is_forward(self) -> bool:
        return self.sums[0].node.op == "attention"

    @property
    def by_key(self) -> bool:
        """Whether the own rows are keys."""
        return self.sums[0].node.attrs.get("of") in ("k", "v", "kv")

    @property
    def is_wide(self) -> bool:
        return max(x.cols for x in self.others) > USUAL_FEATURES

    @property
    def factor(self) -> Expr | None:
        """What multiplies the softmax's weights."""
        first = self.sums[0]
        return next(iter(first.operands[3 + 2 * len(first.depths) :]), None)

    @cached_property
    def rule_exprs(self) -> list[Expr]:
        """All that the weights and the mask need."""
        return in_order([*self.weights, self.sums[0].operands[0], *filter(None, [self.factor])])

    @property
    def keep(self) -> Expr | None:
        keep = self.sums[0].operands[0]
        return None if isinstance(keep, Constant) and keep.value else keep

    @property
    def weights(self) -> list[Expr]:
        return [e.operands[1] for e in self.sums]

    @cached_property
    def rule_loads(self) -> list[Load]:
        """What the weights and the mask read along the other rows."""
        return [e for e in self.rule_exprs if isinstance(e, Load) and OTHER in e.free]

    @property
    def can_load_ahead(self) -> bool:
        """Whether no address of `rule_loads` needs another value. A factor is needed a step too late."""
        return not self.factor and not any(load.inputs for load in self.rule_loads)

    @property
    def waits_in_step(self) -> bool:
        """Whether a step computes with something that it loads itself."""
        return not self.can_load_ahead or not all(isinstance(x.expr, Load) for x in self.others)

    @property
    def layers(self) -> Extent:
        return self.space.batches * self.space.heads

    def items(self, br: int, splits: int = 1) -> Extent:
        """The walks, each of which is one block's."""
        return self.layers * ceil_div(self.space.rows, br) * splits

    @cached_property
    def views(self) -> list[TmaView] | None:
        """Of the own and then the other matrices, if TMA can read them all. Their `batch` counts repeats of heads."""
        space = self.space
        outer = unflatten(variable(BATCH, self.layers * space.repeats), (space.batches, space.heads, space.repeats))
        rewriter, views = Rewriter({}, dict(zip((BATCH, HEAD, REPEAT), outer, strict=True))), []
        for x in (*self.own, *self.others):
            paging, x = (not self.by_key and paged(x)) or (None, x)
            view = isinstance(x.expr, Load) and operand_view(Operand(rewriter.expr(x.expr), x.row, x.rows, x.cols))
            if not (view := with_pages(view, paging) if view and paging else view):
                return None
            views.append(view)
        return views
