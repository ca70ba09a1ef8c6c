"""The sort of a row that a team holds in its registers, as one pass of a kernel that sweeps along rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.loops.sweep import Body, Source, Step, Sweep
from flydsl.blocks.memory.access import Value, element, join, splat
from flydsl.blocks.reduce.team import Team
from flydsl.blocks.sort.merging import MergeTile


def sort_row(sweep: Sweep, body: Body, sources: Sequence[Source], team: Team, dtype: Any) -> Source:
    """Sorts the unsigned words that `body` gives, and returns a source that has them in order.

    The team is a power of two of one block's threads. The sweep has `unroll=None`, and no vector of rows.
    """
    padding, width = dtype((1 << dtype.width) - 1), sweep.width
    steps = [sweep.step(number) for number in range(sweep.steps)]
    loaded = [[source(step) for source in sources] for step in steps]
    vectors = [
        step.inside.select(splat(body(step, *values)[0], width), splat(padding, width))
        for step, values in zip(steps, loaded, strict=True)
    ]
    words = [element(vector, k) for vector in vectors for k in range(width)]
    words += [padding] * (1 - len(words) % 2)
    tile = MergeTile(team, [dtype], len(words))
    tile.share(tile.sort([(word,) for word in words]))

    def in_order(step: Step) -> Value:
        first = fx.Int32(step.col) * width - (0 if sweep.shift is None else fx.Int32(sweep.shift))
        places = (fx.where(element(step.inside.mask, k), first + k, 0) for k in range(width))
        return join([tile.read(place)[0] for place in places])

    results = list(map(in_order, steps))
    return lambda step: results[step.number]
