"""Schedules, and the plan records that they pin."""

from flydsl.schedule.attention.plans import FlashAttention
from flydsl.schedule.catalogue import Schedule
from flydsl.schedule.directives import Axis, Stage, Tile
from flydsl.schedule.dot.plans import BlockTile, MmaTile
from flydsl.schedule.plans import (
    ElementwisePack,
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
from flydsl.schedule.recorded import RecordedSchedule, load

__all__ = [
    "Axis",
    "BlockTile",
    "ElementwisePack",
    "ElementwiseRank2",
    "ElementwiseVector",
    "FlashAttention",
    "Generic",
    "KernelCall",
    "MmaTile",
    "Plan",
    "RecordedSchedule",
    "ReductionAtomic",
    "ReductionSingleBlock",
    "ReductionTree",
    "ReductionWarpRows",
    "RowPipeline",
    "Scan",
    "Schedule",
    "Stage",
    "Tile",
    "load",
]
