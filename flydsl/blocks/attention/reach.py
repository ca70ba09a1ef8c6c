"""The tiles that a mask of linear conditions leaves. Each block works them out, so any length will do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import flydsl.expr as fx
from flydsl.blocks.memory.access import Value


class Limit(NamedTuple):
    """A score counts only if `scale * other + x >= 0`. Over a tile's own rows, x is from `least` to `most`."""

    scale: int
    least: Value
    most: Value


def _between(conditions: Sequence[tuple[int, Value]], length: Value) -> tuple[Value, Value]:
    """The first other row that meets them all, and the one after the last."""
    start, stop = fx.Int32(0), fx.Int32(length)
    for scale, x in ((scale, fx.Int32(x)) for scale, x in conditions):
        if scale > 0:
            start = fx.max(start, -(x // scale))
        else:
            stop = fx.min(stop, x // -scale + 1 if scale else fx.where(x < 0, 0, stop))
    return fx.Uint32(start), fx.Uint32(fx.max(stop, 0))


class Reach:
    """`total` tiles of `size` other rows are not wholly masked, and the first `partial` of them need their masks."""

    def __init__(self, limits: Sequence[Limit], length: Value, size: int) -> None:
        start, stop = _between([(limit.scale, limit.most) for limit in limits], length)
        self._stop = (stop + (size - 1)) // size
        self._start = fx.min(start // size, self._stop)
        start, stop = _between([(limit.scale, limit.least) for limit in limits], length)
        self._low = fx.min((start + (size - 1)) // size, self._stop)
        self._high = fx.max(stop // size, self._low)
        self.total = self._stop - self._start
        self.partial = self.total - (self._high - self._low)

    def tile(self, entry: Value) -> Value:
        """Those after the whole tiles come first, then those before them. An empty reach gives tile 0."""
        after = self._stop - self._high
        tile = fx.where(entry < after, self._high + entry, self._start + entry - after)
        return fx.where(entry < self.total, tile, fx.Uint32(0))
