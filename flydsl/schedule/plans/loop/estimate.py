"""A rough time for a loop under a grid and a block size, from the shapes of its tiles alone. Fitted to an H200."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from flydsl.graph.ir.core import Node, Value
from flydsl.graph.ir.functions import FUNCTIONS
from flydsl.graph.ir.loop_nodes import split_operands
from flydsl.schedule.fusion.cost import SECTOR_BYTES
from flydsl.schedule.plans.loop.dots import SIDE, atom_for, wave_bits
from flydsl.schedule.plans.loop.grid import Grid
from flydsl.sizes import upper_bound
from flydsl.targets import Target

# What a compute unit does in one clock.
LANES, SHARED_BYTES, GLOBAL_BYTES, MULTIPLY_ADDS = 128, 128, 18, 2400
UNHIDDEN = 0.2  # the share of the other units' work that the busiest one does not hide
# Clocks that a thread waits.
PER_STEP, PER_ANCHOR, PER_INSTRUCTION = 200, 120, 2
LOADING = 800  # for its inputs, unless they are prefetched
AT_BARRIERS = 0.2  # what a block loses there if no other takes its place
REPEATING = 0.1  # of all the blocks' work, so that they repeat each other's only for a clear gain


class Estimate(NamedTuple):
    clocks: float
    registers: int  # of a thread
    prefetched: int  # those of them that hold the next step's inputs


@dataclass
class _Work:
    """Of one step."""

    instructions: float = 0  # of a thread
    shared: float = 0  # bytes
    products: float = 0  # on the matrix units
    sums: int = 0  # registers

    def add_dot(self, node: Node, grid: Grid, threads: int, target: Target) -> None:
        a, shape = node.operands[0], [upper_bound(n) for n in grid.shape(node.results[0])]
        terms, size, waves = upper_bound(a.shape[2]), a.dtype.itemsize, threads // target.wave
        if not atom_for(a.dtype, terms, target):
            self.sums = -(-math.prod(shape) // threads)
            self.instructions += self.sums * terms
            self.shared += math.sqrt(self.sums) * terms * threads * size
            return
        bits = wave_bits(shape, waves)
        batches, rows, columns = (-(-n // (unit << k)) for n, unit, k in zip(shape, (1, SIDE, SIDE), bits, strict=True))
        slices, self.sums = batches * -(-terms // SIDE), batches * rows * columns * SIDE * SIDE // target.wave
        self.instructions += slices * (rows + columns + 8 * rows * columns)
        self.products += slices * rows * columns * SIDE**3 * waves * size / 2
        # Where a wave has whole rows, its left operand is likely to be in its registers already.
        self.shared += slices * (columns + rows * (1.5 if bits[2] else 0.5)) * SIDE * SIDE * size * waves


def _bytes_moved(value: Value, grid: Grid) -> float:
    """Memory moves whole sectors, also for a tile that is narrower than one."""
    shapes = value.shape, grid.shape(value)
    whole, part = (min(upper_bound(shape[-1]) * value.dtype.itemsize, SECTOR_BYTES) if shape else 1 for shape in shapes)
    return grid.size(value) * value.dtype.itemsize * whole / part


def estimate(node: Node, grid: Grid, threads: int, target: Target, shared: int = 1) -> Estimate:
    """`shared` is a block's bytes of shared memory, as far as they are known."""
    body, work, sums = node.attrs["body"], _Work(), [0, 0]
    state, slices, _ = split_operands(node, body.inputs)

    def share(size: int) -> int:
        return -(-size // threads)

    varying = set(body.inputs)  # masks mostly fold away
    for each in (each for each in body.nodes if not varying.isdisjoint(each.operands)):
        varying.update(each.results)
        if each.op == "elementwise":
            work.instructions += share(grid.size(each.results[0])) * FUNCTIONS[each.attrs["function"]].cost * 0.7
        elif each.op in ("reduce", "scan"):
            work.instructions += share(grid.size(each.operands[0])) + 10
        elif each.op == "dot":
            work.add_dot(each, grid, threads, target)
            sums.append(work.sums)

    streamed = [*slices, *(output.value for output in body.outputs[len(state) :])]
    moved = sum(_bytes_moved(x, grid) for x in streamed)
    prefetched = sum(-(-share(grid.size(x)) * x.dtype.itemsize // 4) for x in slices) if state else 0
    held = sum(share(grid.size(x)) * max(x.dtype.itemsize // 4, 1) for x in state)
    registers = held + sum(sorted(sums)[-2:]) + prefetched + max(sums) // 2 * (not state)

    units = (work.instructions * threads / LANES, (work.shared + moved) / SHARED_BYTES, work.products / MULTIPLY_ADDS)
    busiest = max(*units, moved / GLOBAL_BYTES)
    busy = busiest + UNHIDDEN * (sum(units) + moved / GLOBAL_BYTES - busiest)
    anchors = sum(each.op in ("reduce", "scan", "dot") for each in body.nodes)
    waiting = PER_STEP + PER_ANCHOR * anchors + PER_INSTRUCTION * work.instructions + LOADING * (not state)
    steps = upper_bound(node.attrs["length"])
    blocks = upper_bound(grid.blocks) * (1 if state else steps)
    each_unit = -(-blocks // target.units)
    room = min(target.register_file // (threads * min(registers + 48, 255)), target.threads_per_unit // threads)
    resident = max(min(room, target.shared_bytes // max(shared, 1), each_unit, 16), 1)
    clocks = max(each_unit * busy * (1 + AT_BARRIERS / resident), -(-each_unit // resident) * waiting)
    clocks += REPEATING * (busy * blocks / target.units + waiting)
    return Estimate(clocks * (steps if state else 1), registers, prefetched)
