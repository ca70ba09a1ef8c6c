"""Checks of a plan's fields against what a target has. Each refusal gives the numbers and what would fit."""

from __future__ import annotations

from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.rows.geometry import power_above
from flydsl.targets import Target

MAX_WIDTH = 32
MAX_UNROLLED = 256  # elements for each thread
MAX_IDLE_PARTS = 4096  # a pin may cut any work into this many, even if most are then empty
WORKING_REGISTERS = 24  # for addresses and values in passing


def check_width(width: int, target: Target, pins: Pins) -> None:
    if width != power_above(width):
        message = f"no access moves {width} elements; use {power_above(width) // 2} or {power_above(width)}"
        raise pins.refusal(message, "no plan", "width")
    if width > MAX_WIDTH:
        raise pins.refusal(f"a vector of {width} is too long on {target}; {MAX_WIDTH} is the most", "too big", "width")


def check_threads(threads: int, target: Target, pins: Pins) -> None:
    if threads > target.max_threads:
        message = f"this makes blocks of {threads:,} threads; {target} has {target.max_threads:,}"
        raise pins.refusal(message, "too big", "threads", "lanes", "warps", "threads_x", "threads_y", "rows")


def check_unroll(unroll: int, width: int, pins: Pins) -> None:
    if unroll * width > MAX_UNROLLED:
        message = f"unrolling {unroll:,} vectors of {width} is too much for one thread; {MAX_UNROLLED // width} fit"
        raise pins.refusal(message, "too big", "unroll")


def check_shared(needed: int, target: Target, pins: Pins, fix: str) -> None:
    if needed > target.shared_bytes:
        message = f"this needs {needed:,} B of shared memory; {target} has {target.shared_bytes:,} B. Instead, {fix}"
        raise pins.refusal(message, "too big", "residence", "rows", "cols")


def register_room(threads: int, target: Target) -> int:
    """The registers in which each thread of a block can hold data."""
    return min(target.max_registers, 256, target.register_file // threads) - WORKING_REGISTERS
