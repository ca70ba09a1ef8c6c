"""What the Hopper engine keeps in shared memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from flydsl.schedule.ir.index import variable
from flydsl.schedule.ir.scalar import Load
from flydsl.schedule.plans.attention.exprs import FEATURE, OWN
from flydsl.schedule.plans.attention.paging import Paging, paged
from flydsl.schedule.plans.attention.problem import Problem
from flydsl.schedule.plans.dot.problem import Operand
from flydsl.schedule.plans.dot.tma import TmaView
from flydsl.schedule.plans.rows.geometry import ceil_div, round_up

WGMMA_DEPTH, WGMMA_WIDTH = 16, 256
STRIP = 64  # features in the widest swizzle
_TILE_ALIGNMENT, _RING_BYTES = 1024, 16  # the second for the mbarriers of one stage
_OUTGOING_BYTES = 2 * 64 * STRIP * 4  # of a step's share of the gradient of q


class Staged(NamedTuple):
    """A matrix, and the columns of its tiles in shared memory."""

    operand: Operand
    view: TmaView
    stored: int
    paging: Paging | None = None


def _stored_features(x: Operand) -> int:
    """TMA is slow to fetch a tile in strips that are narrow or not aligned."""
    is_awkward = x.along == "cols" and x.cols > STRIP // 2 and x.cols % (STRIP // 2) != 0
    return round_up(x.cols, STRIP if is_awkward or x.cols > WGMMA_WIDTH else WGMMA_DEPTH)


def _starts(part: Operand, whole: Operand) -> bool:
    """Whether the rows of `part` are the first features of those of `whole`."""
    assert isinstance(part.expr, Load) and isinstance(whole.expr, Load)
    cut = whole.expr.offset.substitute(lambda v: variable(FEATURE, part.cols) if v.name == FEATURE else None)
    return part.cols <= whole.cols and (whole.expr.buffer, cut) == (part.expr.buffer, part.expr.offset)


@dataclass(frozen=True)
class Staging:
    """Sums that are too wide for one warpgroup are cut into `slices` of `features` each."""

    own: tuple[Staged, ...]
    others: tuple[Staged, ...]
    summed: tuple[int, ...]
    slices: int
    features: int
    columns: tuple[Load, ...]  # what the weights read of each other row, for the gradients of k and v
    adds_queries: bool

    @staticmethod
    def of(problem: Problem, *, adds_queries: bool = False) -> Staging:
        """If the kernel `adds_queries`, it also makes the gradient of q."""
        pairs = zip((*problem.own, *problem.others), problem.views or (), strict=True)
        staged = []
        for x, view in pairs:
            paging, plain = paged(x) or (None, x)
            staged.append(Staged(x, view, round_up(x.cols, STRIP) if adds_queries else _stored_features(plain), paging))
        own, others, summed = staged[: len(problem.own)], staged[len(problem.own) :], problem.summed
        slices = ceil_div(problem.region.cols, WGMMA_WIDTH)
        features = round_up(ceil_div(problem.region.cols, slices), STRIP if slices > 1 else WGMMA_DEPTH)
        # Wide tiles leave no room to overlap steps, so values that are part of the keys are read where those are.
        if problem.is_forward and problem.is_wide and _starts(others[1].operand, others[0].operand):
            others, summed = others[:1], (0,)
        if slices > 1:
            others[-1] = others[-1]._replace(stored=max(others[-1].stored, slices * features))
        columns = (e for e in problem.rule_loads if OWN not in e.free and not e.inputs and e.dtype.bits >= 16)
        return Staging(
            tuple(own), tuple(others), summed, slices, features, tuple(columns) * problem.by_key, adds_queries
        )

    def tile_bytes(self, br: int, bc: int, stages: int, resident: int = 1) -> int:
        size = self.own[0].operand.dtype.itemsize
        tiles = [x.stored * br * resident for x in self.own] + [x.stored * bc * stages for x in self.others]
        total = sum(round_up(tile * size, _TILE_ALIGNMENT) for tile in tiles)
        total += (2 * br * bc * size + _OUTGOING_BYTES + _RING_BYTES) * self.adds_queries
        return total + (stages * len(self.others) + 8) * _RING_BYTES

    def column_bytes(self, bc: int, stages: int) -> int:
        return (sum(e.dtype.itemsize for e in self.columns) * bc + _RING_BYTES) * stages
