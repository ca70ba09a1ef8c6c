"""The loop along K on gfx950 with two waves for each SIMD, of which one multiplies while the other reads and loads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, cast

import flydsl.expr as fx
from flydsl.blocks.memory.access import Value
from flydsl.blocks.mma.lds_loads import lds_barrier
from flydsl.blocks.mma.loaders import LdsCopier, Loader
from flydsl.blocks.mma.pipeline import Multiplier, Pipeline

_SIMDS = 4  # of a compute unit, to which a block's waves are dealt in turn


class HalvesMultiplier(Multiplier, Protocol):
    """Multiplies a whole step for the upper half of the tile, and then for the lower."""

    def read_half(self, slot: Value, half: int, earlier: Any) -> Any:
        """The registers of that half of A and all of B. `earlier` is what the upper half read, or None."""

    def multiply_half(self, sums: Any, fragments: Any, half: int) -> None: ...


class Staggered(Pipeline):
    """The later half of the waves runs one barrier behind, so the matrix units never wait for a barrier or for LDS.

    A step has two parts: all of B with the upper half of A, and the lower half of A. Each part is loaded again as soon
    as all waves have read it, so that with two stages a whole step is always in flight.
    """

    @staticmethod
    def suits(loaders: Sequence[Loader]) -> bool:
        """The loader of A comes first."""
        a, are_direct = loaders[0], all(isinstance(loader, LdsCopier) for loader in loaders)
        if not are_direct or a.threads != 2 * _SIMDS * fx.num_warp_threads() or len(a.pieces) % 2:
            return False
        return int(a.staged.offset(a.shape[0] // 2, 0)) == a.staged.size // 2

    def _long(self, multiplier: Multiplier) -> Any:
        halves, stages, sums = cast(HalvesMultiplier, multiplier), self.stages, multiplier.zeros()
        is_late = fx.rocdl.readfirstlane(fx.Int32, fx.thread_idx.x) >= _SIMDS * fx.num_warp_threads()

        def step(turn: Value, slot: Value) -> Value:
            fragments = None
            for half in range(2):
                fragments = halves.read_half(slot, half, fragments)
                self._copy_part(turn + stages - 1 + half, slot if half else self._moved(slot, -1), 1 - half)
                self._arrive_part()
                fx.rocdl.s_setprio(1)
                halves.multiply_half(sums, fragments, half)
                fx.rocdl.s_setprio(0)
                _in_order_barrier()
            return self._moved(slot, 1)

        first, masked, zero = self.steps.at(0), self.steps.is_ragged, fx.Uint32(0)
        by_hand = [(loader, loader.fetch(first, masked)) for loader in self.loaders if masked]
        for part in range(2 * masked, 2 * stages - 1):
            self._copy_part(part // 2, fx.Uint32(part // 2), part % 2)
        for loader, registers in by_hand:
            loader.stash(registers, first, zero, masked)
        self._arrive_part()
        fx.branch(is_late, fx.rocdl.s_barrier)
        fx.loop(zero, fx.Uint32(self.steps.count), 1, step, zero, unroll=1)
        fx.branch(~is_late, fx.rocdl.s_barrier)
        self._wait(0)
        return sums

    def _copy_part(self, turn: Value, slot: Value, part: int) -> None:
        a, *bs = cast(list[LdsCopier], self.copiers)
        a.copy(self.steps.at(turn), slot, half=part)
        for b in bs if part == 0 else ():
            b.copy(self.steps.at(turn), slot)
        a.commit()

    def _arrive_part(self) -> None:
        """Waits for the next part to be read, and leaves the later ones in flight."""
        self._wait(self.stages - 1, groups=2)
        fx.rocdl.sched_barrier(0)
        lds_barrier()
        fx.rocdl.sched_barrier(0)


def _in_order_barrier() -> None:
    """The compiler moves nothing across it."""
    fx.rocdl.sched_barrier(0)
    fx.rocdl.s_barrier()
    fx.rocdl.sched_barrier(0)
