"""Schedules, and the plan records that they pin."""

from flydsl.schedule.directives import Axis, Schedule, Stage, Tile
from flydsl.schedule.dot.plans import BlockTile, MmaTile
from flydsl.schedule.plans import (
    ElementwiseRank2,
    ElementwiseVector,
    Generic,
    KernelCall,
    Plan,
    ReductionAtomic,
    ReductionSingleBlock,
    ReductionTree,
    ReductionWarpRows,
    RowPipeline,
    Scan,
)

__all__ = [
    "Axis",
    "BlockTile",
    "ElementwiseRank2",
    "ElementwiseVector",
    "Generic",
    "MmaTile",
    "KernelCall",
    "Plan",
    "ReductionAtomic",
    "ReductionSingleBlock",
    "ReductionTree",
    "ReductionWarpRows",
    "RowPipeline",
    "Scan",
    "Schedule",
    "Stage",
    "Tile",
]
