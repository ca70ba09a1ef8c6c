"""Schedules, and the plan records that they pin."""

from flydsl.schedule.language.catalogue import Schedule
from flydsl.schedule.language.directives import Axis, Stage, Tile
from flydsl.schedule.language.recorded import RecordedSchedule, load
from flydsl.schedule.plans.attention.records import FlashAttention
from flydsl.schedule.plans.dot.records import BlockTile, MmaTile
from flydsl.schedule.plans.loop.records import StateLoop
from flydsl.schedule.plans.nest.records import LoopNest
from flydsl.schedule.plans.records import (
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

__all__ = [
    "Axis",
    "BlockTile",
    "ElementwisePack",
    "ElementwiseRank2",
    "ElementwiseVector",
    "FlashAttention",
    "Generic",
    "KernelCall",
    "LoopNest",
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
    "StateLoop",
    "Tile",
    "load",
]
