"""Pieces of kernels that the plans are made of, and that hand-written kernels can use too."""

from flydsl.blocks import attention, coarse, matmul
from flydsl.blocks.loops.dispatch import dispatch
from flydsl.blocks.loops.lanes import each, iterate
from flydsl.blocks.loops.phases import run_phases
from flydsl.blocks.loops.sweep import Deferred, Step, Sweep, prefetch
from flydsl.blocks.loops.tile import Cell, Tile
from flydsl.blocks.memory.access import (
    Live,
    counting,
    load,
    load_one,
    load_picked,
    shared_array,
    store,
    store_picked,
    update,
)
from flydsl.blocks.memory.bins import Bins
from flydsl.blocks.memory.extents import Extent
from flydsl.blocks.memory.indices import Check, checked_index, clamped_index
from flydsl.blocks.memory.prefetching import prefetch_arrays
from flydsl.blocks.mma.instructions import load_matrices, multiply_add
from flydsl.blocks.reduce.look_back import LookBack, take_ticket
from flydsl.blocks.reduce.reducers import Joint, Moments, OnlineSoftmax, Reducer
from flydsl.blocks.reduce.scan import Carry, scan_layout, team_scan, warp_scan
from flydsl.blocks.reduce.team import Team, warp_reduce
from flydsl.blocks.sort.networks import Smallest
from flydsl.blocks.sort.rows import sort_row

__all__ = [
    "Bins",
    "Carry",
    "Cell",
    "Check",
    "Deferred",
    "Extent",
    "Joint",
    "Live",
    "LookBack",
    "Moments",
    "OnlineSoftmax",
    "Reducer",
    "Smallest",
    "Step",
    "Sweep",
    "Team",
    "Tile",
    "attention",
    "checked_index",
    "clamped_index",
    "coarse",
    "counting",
    "dispatch",
    "each",
    "iterate",
    "load",
    "load_matrices",
    "load_one",
    "load_picked",
    "matmul",
    "multiply_add",
    "prefetch",
    "prefetch_arrays",
    "run_phases",
    "scan_layout",
    "shared_array",
    "sort_row",
    "store",
    "store_picked",
    "take_ticket",
    "team_scan",
    "update",
    "warp_reduce",
    "warp_scan",
]
