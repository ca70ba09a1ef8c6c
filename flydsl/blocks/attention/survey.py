"""Lists the tiles that a mask leaves, when that depends on data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import flydsl.expr as fx
from flydsl.blocks.attention.rows import Rule
from flydsl.blocks.attention.tiling import HEADER, Lists, Spot, Tiling
from flydsl.blocks.memory.access import Live, Truth, Value, element, shared_array
from flydsl.blocks.memory.extents import Extent

_KEPT, _HIDDEN = 1, 2
_PARTIAL, _FULL, _EMPTY = range(3)  # in the order of a list


def _each(start: Value, stop: Value, step: int, body: Callable[[Value], None]) -> None:
    def once(k: Value, nothing: tuple[()]) -> tuple[()]:
        body(k)
        return nothing

    fx.loop(start, fx.Uint32(stop), fx.Uint32(step), once, (), unroll=1)


def survey(
    tiling: Tiling,
    rule: Rule,
    lists: Lists,
    *,
    by_row: bool,
    bounds: Callable[[Spot], Sequence[Truth]] = lambda at: (False, True),
) -> None:
    """A whole kernel, with a block for each list. `by_row` says whether the mask depends on the own row.

    `bounds` takes the numbers of tiles, and says whether the mask surely holds in all of one, and whether it may
    anywhere. Any other tile is looked at score by score, or counts as partly masked if the rule has no mask.
    """
    t, wave, thread = tiling, fx.num_warp_threads(), fx.Uint32(fx.thread_idx.x)
    threads, across, width = fx.known_block_size()[0], t.counts[1], rule.width
    _, heads, own_tiles = (Extent.of(extent).to(fx.Uint32) for extent in lists.shape)
    layer, own_tile = divmod(fx.Uint32(fx.block_idx.x), own_tiles)
    start, room = t.spot(*divmod(layer, heads)), t.pieces[1].most
    height, length = min(t.tile[0], t.extents[2].most) if by_row else 1, t.tile[1] // width
    kinds = shared_array(fx.SharedAllocator(static=False), fx.Uint8, room + -room % 16)  # loads may be widened

    def classify(tile: Value) -> None:
        def look(number: Value, seen: Value) -> Value:
            rest, column = divmod(number, length)
            repeat, row = divmod(rest, height)
            own = fx.min(t.index(own_tile * t.tile[0] + row), t.index(t.rows - 1))
            other = fx.min(t.index(tile * length + column), t.index(t.others // width - 1))
            at = replace(start, repeat=t.index(repeat), own=own, other=other, live=Live(width))
            kept = rule.keep(at, *rule.fixed(replace(at, live=Live()))) if rule.keep else True
            for k in range(width):
                seen |= fx.where(element(kept, k), _KEPT, _HIDDEN)
            return seen

        always, ever = bounds(replace(start, own=t.index(own_tile), other=t.index(tile)))
        seen = fx.where(ever, fx.Int32(_KEPT), 0) | fx.where(always, fx.Int32(0), _HIDDEN)
        if rule.keep:
            is_open = seen == _KEPT | _HIDDEN
            scores = fx.where(is_open, fx.Uint32(t.repeats * height * length), 0)
            seen = fx.loop(thread % wave, scores, fx.Uint32(wave), look, fx.where(is_open, 0, seen))
            for level in range(wave.bit_length() - 1):
                seen |= fx.shuffle_xor(seen, 1 << level, wave)
        is_full = (seen == _KEPT) & (tile < t.others // t.tile[1])
        kind = fx.where(is_full, _FULL, fx.where(seen == _HIDDEN, _EMPTY, _PARTIAL))
        fx.branch(thread % team == 0, lambda: (kinds + tile).store(kind.to(fx.Uint8)))

    def place(tile: Value) -> None:
        mine = fx.Int32((kinds + tile).load())

        def count(other: Value, counts: list[Value]) -> list[Value]:
            kind = fx.Int32((kinds + other).load())
            tests = (kind == _PARTIAL, kind != _EMPTY, (kind < mine) | ((kind == mine) & (other < tile)))
            return [n + fx.Int32(test) for n, test in zip(counts, tests, strict=True)]

        *header, before = fx.loop(fx.Uint32(0), fx.Uint32(across), 1, count, [fx.Int32(0)] * 3)
        first = lists.pointer + fx.Uint64(fx.block_idx.x) * (HEADER + across)
        (first + (HEADER + before)).store(fx.Int32(tile))
        for k, n in enumerate(header):
            fx.branch(tile == 0, partial((first + k).store, n))

    team = wave if rule.keep else 1  # that takes a tile
    _each(thread // team, across, threads // team, classify)
    fx.barrier()
    _each(thread, across, threads, place)
