"""Pieces of kernels that the plans are made of, and that hand-written kernels can use too."""

from flydsl.blocks.access import Live, checked_index, counting, load, load_one, shared_array, store, update
from flydsl.blocks.reducers import Joint, OnlineSoftmax, Reducer
from flydsl.blocks.sweep import Step, Sweep
from flydsl.blocks.team import Team, warp_reduce
from flydsl.blocks.tile import Cell, Tile

__all__ = [
    "Cell",
    "Joint",
    "Live",
    "OnlineSoftmax",
    "Reducer",
    "Step",
    "Sweep",
    "Team",
    "Tile",
    "checked_index",
    "counting",
    "load",
    "load_one",
    "shared_array",
    "store",
    "update",
    "warp_reduce",
]
