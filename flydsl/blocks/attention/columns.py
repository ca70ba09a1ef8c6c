"""What a rule needs of each other row, such as a query's log-sum-exp, staged in shared memory on Hopper."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.attention.rows import Ahead, Loaded, Rows
from flydsl.blocks.attention.tiling import Spot, Step, Tiling
from flydsl.blocks.memory.access import Live, Value, load, shared_array, store
from flydsl.blocks.mma.ring import Ring
from flydsl.expr import nvvm


class Columns:
    """One warp fills a stage once the tile with that number is free, so a `Ring`'s releases serve for both."""

    def __init__(self, allocator: Any, tiling: Tiling, ahead: Ahead, stages: int) -> None:
        self.tiling, self.ahead, self.stages, self.length = tiling, ahead, stages, tiling.tile[1]
        self.arrays = [shared_array(allocator, dtype, stages * self.length) for dtype in ahead.dtypes]
        self.filled = nvvm.allocate_mbarriers(allocator, stages)
        for stage in range(stages):
            fx.branch(fx.thread_idx.x == 0, partial(nvvm.mbarrier_init, self.filled + stage, fx.num_warp_threads()))

    def fill(self, at: Spot, step: Step, ring: Ring, fill: Value) -> None:
        """In a whole warp. Rows past the end repeat the last."""
        t, width, lanes = self.tiling, self.ahead.width, fx.num_warp_threads()
        count, held = self.length // width, []
        for first in range(0, count, lanes):
            vector = fx.Uint32(fx.lane_id()) + first
            other = t.index(step.tile) * count + t.index(vector)
            if t.is_ragged or count % lanes:
                other = fx.min(other, t.index(t.others // width - 1))
            values = self.ahead.read(replace(at, repeat=t.index(step.repeat), other=other, live=Live(width)))
            held.append((vector, values, Live(width).where(first + lanes <= count or vector < count)))
        ring.claim(fill)
        for vector, values, live in held:
            for array, value in zip(self.arrays, values, strict=True):
                store(array + ring.stage(fill) * self.length, vector * width, value, live)
        nvvm.mbarrier_arrive(self.filled + ring.stage(fill))

    def wait(self, rows: Rows, ring: Ring, fill: Value) -> Loaded:
        width, run, layout = self.ahead.width, rows.run, rows.fragment_rows
        nvvm.mbarrier_wait(self.filled + ring.stage(fill), fx.Uint32(fill) // self.stages & 1)
        starts = [array + ring.stage(fill) * self.length + layout.group * run for array in self.arrays]

        def read(vector: int) -> Sequence[Value]:
            whole, within = divmod(vector * width, run)
            return [load(start, whole * run * layout.groups + within, Live(width)) for start in starts]

        return read
