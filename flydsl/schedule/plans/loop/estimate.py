"""A rough time for a loop under a grid and a block size, from the shapes of its tiles alone."""

from __future__ import annotations

import math
from typing import NamedTuple

from flydsl.graph.ir.core import Node
from flydsl.graph.ir.functions import FUNCTIONS
from flydsl.graph.ir.loop_nodes import split_operands
from flydsl.schedule.plans.loop.dots import SIDE, atom_for, wave_bits
from flydsl.schedule.plans.loop.grid import Grid
from flydsl.sizes import upper_bound
from flydsl.targets import Target

# What a compute unit does in one clock.
LANES = 128
SHARED_BYTES = 128
GLOBAL_BYTES = 18
# Clocks that a thread waits.
PER_STEP, PER_ANCHOR, PER_INSTRUCTION = 200, 120, 2
LOADING = 800  # for its inputs, unless they are prefetched


class Estimate(NamedTuple):
    clocks: float
    registers: int  # of a thread
    prefetched: int  # those of them that hold the next step's inputs


def estimate(node: Node, grid: Grid, threads: int, target: Target) -> Estimate:
    body, waves = node.attrs["body"], threads // target.wave
    state, slices, _ = split_operands(node, body.inputs)
    instructions = shared = anchors = 0.0  # of a thread, of the block, of the body
    sums = [0, 0]

    def share(size: int) -> int:
        return -(-size // threads)

    for each in body.nodes:
        size = grid.size(each.results[0])
        if each.op == "elementwise":
            instructions += share(size) * FUNCTIONS[each.attrs["function"]].cost
        elif each.op in ("reduce", "scan"):
            instructions += share(grid.size(each.operands[0])) + 10
        elif each.op == "dot":
            a, shape = each.operands[0], [upper_bound(n) for n in grid.shape(each.results[0])]
            terms, held = upper_bound(a.shape[2]), share(size)
            if atom_for(a.dtype, terms, target):
                bits = wave_bits(shape, waves)
                batches, rows, columns = (
                    -(-n // (unit << k)) for n, unit, k in zip(shape, (1, SIDE, SIDE), bits, strict=True)
                )
                fragments, held = batches * -(-terms // SIDE), batches * rows * columns * SIDE * SIDE // target.wave
                instructions += fragments * (rows + columns + 16 * rows * columns)
                shared += fragments * (rows + columns) * SIDE * SIDE * a.dtype.itemsize * waves
            else:
                instructions += held * terms
                shared += 2 * math.sqrt(held) * terms * threads * a.dtype.itemsize / 2
            sums.append(held)
        anchors += each.op in ("reduce", "scan", "dot")

    streamed = [*slices, *(output.value for output in body.outputs[len(state) :])]
    moved = sum(grid.size(x) * x.dtype.itemsize for x in streamed)
    prefetched = sum(-(-share(grid.size(x)) * x.dtype.itemsize // 4) for x in slices)
    registers = (
        sum(share(grid.size(x)) * max(x.dtype.itemsize // 4, 1) for x in state) + sum(sorted(sums)[-2:]) + prefetched
    )

    busy = max(instructions * threads / LANES, shared / SHARED_BYTES, moved / GLOBAL_BYTES)
    waiting = PER_STEP + PER_ANCHOR * anchors + PER_INSTRUCTION * instructions + LOADING * (not state)
    steps = upper_bound(node.attrs["length"])
    blocks = upper_bound(grid.blocks) * (1 if state else steps)
    each_unit = -(-blocks // target.units)
    resident = max(min(target.register_file // (threads * (registers + 48)), target.threads_per_unit // threads, 16), 1)
    times = each_unit * busy, -(-each_unit // resident) * waiting
    crowding = busy * blocks / target.units / 2  # so that blocks repeat each other's work only for a clear gain
    return Estimate((max(times) + min(times) / 3 + crowding) * (steps if state else 1), registers, prefetched)
