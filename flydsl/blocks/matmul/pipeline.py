"""The loop along K, with later steps on their way to shared memory and the next slice on its way to registers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import flydsl.expr as fx
from flydsl.blocks.access import Value
from flydsl.blocks.matmul.staging import Loader
from flydsl.blocks.matmul.tiling import Place, Tiling


class Multiplier(Protocol):
    """Multiplies the tiles in a slot, one of `slices` slices of K at a time."""

    slices: int

    def zeros(self) -> Any: ...

    def read(self, slot: Value, number: int) -> Any:
        """This thread's registers of one slice of every operand."""

    def multiply(self, sums: Any, fragments: Any) -> Any: ...


class Steps:
    """The order in which a block takes its steps: the last one first, since only that can be ragged.

    The loop then has no masks. Past its end it loads whole steps that exist, and ignores them, so it has no branches.
    """

    def __init__(self, tiling: Tiling, place: Place) -> None:
        self.index, self.first, self.count = tiling.index, place.first, place.steps
        self.whole, ragged = divmod(tiling.shape[3], tiling.tile[2])
        self.is_ragged = bool(ragged)
        self.is_single = isinstance(self.count, int) and self.count == 1

    def at(self, turn: Value) -> Value:
        if isinstance(turn, int) and turn == 0:
            return self.first + self.count - 1 if self.is_ragged else self.first
        return fx.min(self.first + turn - int(self.is_ragged), self.index(self.whole - 1))


def run_pipeline(tiling: Tiling, place: Place, loaders: Sequence[Loader], multiplier: Multiplier, stages: int) -> Any:
    """Returns the multiplier's sums. With two stages or more, a step has one barrier."""
    steps, zero = Steps(tiling, place), fx.Uint32(0)
    first = [loader.fetch(steps.at(0), steps.is_ragged) for loader in loaders]
    for loader, held in zip(loaders, first, strict=True):
        loader.stash(held, steps.at(0), zero, steps.is_ragged)
    if steps.is_single:
        fx.barrier()
        sums = multiplier.zeros()
        for number in range(multiplier.slices):
            sums = multiplier.multiply(sums, multiplier.read(zero, number))
        return sums

    def step(turn: Value, carried: Any) -> Any:
        sums, fragments, held, slot = carried
        for number in range(1, multiplier.slices):
            following = multiplier.read(slot, number)
            sums, fragments = multiplier.multiply(sums, fragments), following
        if stages == 1:
            fx.barrier()
        slot = next_slot(slot, stages)
        for loader, registers in zip(loaders, held, strict=True):
            loader.stash(registers, steps.at(turn + 1), slot)
        held = [loader.fetch(steps.at(turn + 2)) for loader in loaders]
        fx.barrier()
        following = multiplier.read(slot, 0)
        return multiplier.multiply(sums, fragments), following, held, slot

    held = [loader.fetch(steps.at(1)) for loader in loaders]
    fx.barrier()
    start = (multiplier.zeros(), multiplier.read(zero, 0), held, zero)
    return fx.loop(zero, fx.Uint32(steps.count), 1, step, start, unroll=1)[0]


def next_slot(slot: Value, stages: int) -> Value:
    return slot ^ (stages - 1) if stages <= 2 else fx.where(slot == stages - 1, fx.Uint32(0), slot + 1)
