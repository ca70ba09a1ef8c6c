"""Runs a batch. Lanes that are at the same place form a strand, which splits at a branch and merges at a join.

The strand that is earliest in the source always runs first, which brings a wave back together after every `if` and
loop. When a strand blocks, later ones run, except for their lanes whose wave still has lanes behind.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from flydsl.backend.simulator.batch import Batch
from flydsl.backend.simulator.lanes import ActiveLanes
from flydsl.backend.simulator.program import Block
from flydsl.backend.simulator.values import Tainted, bare, choose, taint
from flydsl.errors import CompileError
from flydsl.isa.meaning import Array

_EVERY_LANE = np.ones((1, 1), bool)
_TURNS_BETWEEN_CHECKS = 256


@dataclass(slots=True)
class Strand:
    slots: list[Array]
    mask: Array
    paused: bool = False  # at the end of a turn of a loop that polls memory

    def split(self, part: Array) -> Strand:
        """Takes some lanes, but not all, away into a new strand."""
        self.mask = self.mask & ~part
        return Strand(self.slots.copy(), part)


@dataclass(slots=True)
class _Loop:
    turns: int = 0
    polls: int = 0  # as counted at the end of the last turn
    state: tuple[int, int] | None = None


def _simplified(mask: Array) -> Array:
    return _EVERY_LANE if mask.all() else mask


class Scheduler:
    def __init__(self, batch: Batch) -> None:
        self.batch, self.blocks = batch, batch.launch.program.blocks
        self.lanes = ActiveLanes(batch)
        slots = batch.launch.program.slots.copy()
        for (slot, _), argument in zip(batch.launch.program.parameters, batch.launch.arguments, strict=True):
            slots[slot] = argument
        self.strands = {0: Strand(slots, _simplified(batch.exists))}  # by the block that they are about to enter
        self.loops: dict[int, _Loop] = defaultdict(_Loop)

    @property
    def resident_blocks(self) -> int:
        running = ~self.batch.exited.reshape(-1, self.batch.cluster_size * self.batch.shape[1]).all(axis=1)
        return int(running.sum()) * self.batch.cluster_size

    def run(self) -> None:
        """Gives each polling loop one more turn, and goes on until no lane can."""
        for number, strand in sorted(self.strands.items()):
            if strand.paused:
                self.strands.pop(number).paused = False
                self._place(self.blocks[number].successors[0], strand)
        while chosen := self._choose():
            number, strand = chosen
            if self.blocks[number].ends_turn:
                self._end_turn(number, strand)
            else:
                self._execute(self.blocks[number], strand)
        if self.strands and not any(strand.paused for strand in self.strands.values()):
            self.report_deadlock()
        if not self.strands and self.lanes.sanitizer:
            self.lanes.sanitizer.races.finish()

    def _choose(self) -> tuple[int, Strand] | None:
        behind = None
        for number in sorted(self.strands):
            block, strand = self.blocks[number], self.strands[number]
            going = strand.mask if behind is None else strand.mask & ~self.batch.whole_waves(behind)
            if block.wait and going.any():
                self._activate(going)
                self.lanes.step = block.wait
                going = going & block.wait.function(self.lanes, *[strand.slots[slot] for slot in block.wait.inputs])
            if not strand.paused and going.any():
                if going is strand.mask or not (strand.mask & ~going).any():
                    return number, self.strands.pop(number)
                return number, strand.split(going)
            behind = strand.mask if behind is None else behind | strand.mask
        return None

    def _end_turn(self, number: int, strand: Strand) -> None:
        """A loop that polls lets everything else run first. Any other is checked now and then for standing still."""
        block, loop, launch = self.blocks[number], self.loops[number], self.batch.launch
        if loop.polls != self.lanes.polls:
            loop.polls = self.lanes.polls
            launch.watches_memory = True
            self._place(number, strand)
            self.strands[number].paused = True
            return
        self._place(block.successors[0], strand)
        loop.turns += 1
        if loop.turns >= _TURNS_BETWEEN_CHECKS and loop.turns % _TURNS_BETWEEN_CHECKS < 2:
            previous, loop.state = loop.state, (launch.changes, self.fingerprint())
            if previous == loop.state:
                message = (
                    "a turn of this loop changes nothing; to wait for another thread, use an atomic or volatile load"
                )
                self.batch.fail("deadlock", block.site, self.batch.first(strand.mask), message)

    def _activate(self, mask: Array) -> None:
        self.lanes.mask, self.lanes.full = mask, mask is _EVERY_LANE

    def _execute(self, block: Block, strand: Strand) -> None:
        lanes, slots = self.lanes, strand.slots
        self._activate(strand.mask)
        try:
            for step in block.steps:
                operands = [slots[slot] for slot in step.inputs]
                if step.rule is None:
                    lanes.step = step
                    for slot, value in zip(step.outputs, step.function(lanes, *operands), strict=True):
                        slots[slot] = value
                elif Tainted in map(type, operands):
                    result = step.function(*map(bare, operands))
                    slots[step.outputs[0]] = taint(result, step.rule(result, operands))
                else:
                    slots[step.outputs[0]] = step.function(*operands)
                for slot in step.dead:
                    slots[slot] = None
        except NotImplementedError as error:
            location = self.batch.launch.program.sites[step.site]
            raise CompileError(f"the simulator cannot run {error}", location=location) from None

        if not block.successors:
            self.batch.exited |= strand.mask
        elif len(block.successors) == 1:
            self._place(block.successors[0], strand)
        else:
            self._branch(block, strand)

    def _branch(self, block: Block, strand: Strand) -> None:
        condition, (then, otherwise) = strand.slots[block.condition], block.successors
        if type(condition) is Tainted and self.lanes.sanitizer:
            self.lanes.sanitizer.require_defined(condition.origin, strand.mask, block.site, "a branch")
            condition = condition.value
        if condition.ndim == 0:
            return self._place(then if condition else otherwise, strand)
        taken = strand.mask & condition
        if not taken.any():
            self._place(otherwise, strand)
        elif not (strand.mask & ~condition).any():
            self._place(then, strand)
        else:
            self._place(then, strand.split(taken))
            self._place(otherwise, strand)

    def _place(self, number: int, strand: Strand) -> None:
        waiting = self.strands.setdefault(number, strand)
        if waiting is not strand:
            ours, theirs = strand.slots, waiting.slots
            for slot in self.blocks[number].live:
                if ours[slot] is not theirs[slot]:
                    theirs[slot] = choose(strand.mask, ours[slot], theirs[slot])
            waiting.mask = _simplified(waiting.mask | strand.mask)

    def fingerprint(self) -> int:
        """The same after two turns only if they left every lane as it was."""
        parts = []
        for number, strand in sorted(self.strands.items()):
            values = [strand.mask, *(bare(strand.slots[slot]) for slot in self.blocks[number].live)]
            parts.append((number, *(value.tobytes() for value in values)))
        return hash(tuple(parts))

    def report_deadlock(self, remark: str = "") -> NoReturn:
        stuck = [(self.blocks[number], strand) for number, strand in sorted(self.strands.items())]
        stuck = [(block, strand) for block, strand in stuck if block.wait or strand.paused]
        lane = self.batch.first(stuck[0][1].mask)
        sites, accounts = [], []
        for block, strand in stuck:
            sites.append(block.wait.site if block.wait else block.site)
            count = np.count_nonzero(np.broadcast_to(strand.mask, self.batch.shape))
            activity = f"in {block.wait.name}" if block.wait else "polling memory that nothing changes"
            accounts.append(f"{count} {activity} at {self.batch.line(sites[-1])}")
        self.batch.fail("deadlock", sites[0], lane, f"no thread can go on; there are {', and '.join(accounts)}{remark}")
