"""Attention for serving and training. Tensors have their tokens before their heads, as projections leave them."""

from __future__ import annotations

import math
from typing import Any

import flydsl.graph as fg
from flydsl.errors import ArgumentError
from flydsl.graph import Tensor
from flydsl.kernels._checks import FLOATS, HALVES, INDICES, count, expect, multiple, no_gradient, one_of, optional
from flydsl.kernels.attention import paged as paged_attention

MAX_FEATURES = 256
_BLOCKS = 1024  # that decoding aims at: enough to keep any card's memory busy
_FEWEST_KEYS = 256  # of a split, or a block would do little but start and end


def _check_window(causal: bool, window: int | None) -> None:
    one_of("causal", causal, (True, False))
    if window is not None:
        count("window", window)
        if not causal:
            raise ArgumentError("window: it counts back from each query, so it needs causal=True")


def _attend(q: Tensor, k: Tensor, v: Tensor, keeps: Any, scale: float | None) -> Tensor:
    q, k, v = (fg.moveaxis(x, 1, 2) for x in (q, k, v))
    return fg.moveaxis(fg.flash_attention(q, k, v, mask_mod=keeps, scale=scale), 2, 1)


@fg.jit
def prefill(
    q: Tensor, k: Tensor, v: Tensor, causal: bool = True, scale: float | None = None, window: int | None = None
) -> Tensor:
    """On (batch, tokens, heads, features); `k` and `v` may have fewer heads. The last query sees the last key.

    With a `window`, a query sees only that many keys, its own among them.
    """
    expect("q", q, FLOATS, "batch", "tokens", "heads", "features")
    expect("k", k, (q.dtype,), q.shape[0], "keys", "key heads", q.shape[3])
    expect("v", v, (q.dtype,), *k.shape[:3], "features")
    _check_window(causal, window)

    def keeps(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        behind = query + (k.shape[1] - q.shape[1]) - key
        return behind >= 0 if window is None else (behind >= 0) & (behind < window)

    return _attend(q, k, v, keeps if causal else None, scale)


@fg.jit
def varlen_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
) -> Tensor:
    """`prefill` for sequences that lie end to end in (tokens, heads, features).

    The starts rise, and have one more entry for the end. Tokens of no sequence give zeros.
    """
    expect("q", q, FLOATS, "tokens", "heads", "features")
    expect("k", k, (q.dtype,), "keys", "key heads", q.shape[2])
    expect("v", v, (q.dtype,), *k.shape[:2], "features")
    expect("query_starts", query_starts, INDICES, "sequences + 1")
    expect("key_starts", key_starts, INDICES, *query_starts.shape)
    multiple("query_starts", "the number of sequences", query_starts.shape[0] - 1, 1)
    _check_window(causal, window)

    # It is one long sequence, in which each query sees a range of keys. Tiles outside the ranges are skipped.
    query_starts, key_starts = query_starts.to(fg.int32), key_starts.to(fg.int32)
    token = fg.arange(q.shape[0], dtype=fg.int32)[:, None]
    first, stop = key_starts[:-1], key_starts[1:]
    if causal:
        stop = stop - (query_starts[1:] - 1 - token)
    if window is not None:
        first = fg.maximum(first, stop - min(window, k.shape[0]))
    is_own = (query_starts[:-1] <= token) & (token < query_starts[1:])
    first, stop = (fg.sum(fg.where(is_own, bound, 0), axis=1, dtype=fg.int32) for bound in (first, stop))

    def keeps(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first[query] <= key) & (key < stop[query])

    return _attend(q[None], k[None], v[None], keeps, scale)[0]


@fg.jit
def paged_prefill(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
) -> Tensor:
    """`prefill` over the first `lengths[s]` keys of the pages `page_table[s]`. The last query sees the last of those.

    The caches are (pages, page size, key heads, features).
    """
    expect("q", q, FLOATS, "sequences", "tokens", "heads", "features")
    sequences, tokens, _, features = q.shape
    expect("keys", keys, (q.dtype,), "pages", "page size", "key heads", features)
    expect("values", values, (q.dtype,), *keys.shape[:3], "features")
    expect("page_table", page_table, INDICES, sequences, "pages of a sequence")
    expect("lengths", lengths, INDICES, sequences)
    if 0 in keys.shape:
        raise ArgumentError(f"keys: the cache of shape {keys.shape} has no room")
    _check_window(causal, window)
    size, room = keys.shape[1], page_table.shape[1] * keys.shape[1]
    lengths = fg.maximum(lengths, 0)
    # As a subscript, a length is checked against the room.
    lengths = fg.arange(room + 1, dtype=fg.int32)[lengths]
    pages = fg.where(fg.arange(page_table.shape[1]) * size < lengths[:, None], page_table, 0)
    k, v = (fg.reshape(cache[pages], (sequences, room, *cache.shape[2:])) for cache in (keys, values))

    def keeps(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        behind = lengths[batch] + ((query + 1 - tokens if causal else 0) - 1 - key)
        return behind >= 0 if window is None else (behind >= 0) & (behind < window)

    return _attend(q, k, v, keeps, scale)


@fg.jit
def paged_decode(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    scale: float | None = None,
    splits: int | None = None,
) -> Tensor:
    """One query for each sequence, over the first `lengths[s]` keys of the pages `page_table[s]`. No key gives zeros.

    The caches are contiguous (pages, page size, key heads, features). `splits` blocks share each head's keys.
    """
    expect("q", q, HALVES, "sequences", "heads", "features")
    sequences, heads, features = q.shape
    multiple("q", "the head size", features, 16)
    count("the head size of q", features, MAX_FEATURES)
    expect("keys", keys, (q.dtype,), "pages", "page size", "key heads", features)
    expect("values", values, (q.dtype,), *keys.shape)
    expect("page_table", page_table, INDICES, sequences, "pages of a sequence")
    expect("lengths", lengths, INDICES, sequences)
    if 0 in keys.shape:
        raise ArgumentError(f"keys: the cache of shape {keys.shape} has no room")
    multiple("q", "the number of heads", heads, keys.shape[2])
    if not isinstance(scale, int | float | None):
        raise ArgumentError(f"scale: expected a Python number, got {scale!r}")
    room = page_table.shape[1] * keys.shape[1]
    if not sequences or not room:
        return fg.zeros_like(q)
    if splits is None:
        splits = max(min(-(-_BLOCKS // (sequences * keys.shape[2])), room // _FEWEST_KEYS), 1)
    count("splits", splits)
    scale = (features**-0.5 if scale is None else float(scale)) * math.log2(math.e)

    means = fg.spec(q.shape, q.dtype) if splits == 1 else fg.spec((sequences, heads, splits, features), fg.float32)
    out = means, fg.spec((sequences, heads, splits, 2), fg.float32)
    operands = q, keys, values, page_table, lengths, scale
    means, statistics = fg.kernel_call(
        paged_attention.launch, *operands, static=True, out=out, vjp=no_gradient("paged_decode")
    )
    if splits == 1:
        return means.named("out")
    peaks, totals = statistics[..., :1], statistics[..., 1:]
    parts = tuple(fg.broadcast_arrays(peaks, totals, totals * means))
    _, total, sums = fg.reduce(parts, _merged, (-math.inf, 0, 0), axis=2, commutative=True)
    return fg.where(total == 0, 0, sums / total).to(q.dtype).named("out")


def _merged(left: tuple[Tensor, ...], right: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Of two softmaxes' peaks in powers of two, totals and weighted sums. As one reduction, it is one kernel."""
    peak = fg.maximum(left[0], right[0])
    first, second = (fg.exp2(side[0] - fg.where(peak == -math.inf, 0, peak)) for side in (left, right))
    return peak, left[1] * first + right[1] * second, left[2] * first + right[2] * second


@fg.jit(donate={"keys": 0, "values": 1})
def append_to_cache(keys: Tensor, values: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """Writes (tokens, key heads, features) into the caches, in place.

    A slot is page * page size + place. A negative one counts from the end: to pad with -1, keep the last slot spare.
    """
    expect("keys", keys, FLOATS, "pages", "page size", "key heads", "features")
    expect("values", values, (keys.dtype,), *keys.shape)
    expect("k", k, (keys.dtype,), "tokens", *keys.shape[2:])
    expect("v", v, (keys.dtype,), *k.shape)
    expect("slots", slots, INDICES, k.shape[0])
    where = slots // keys.shape[1], slots % keys.shape[1]
    return keys.at[where].set(k), values.at[where].set(v)


@fg.jit
def rope(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None, interleaved: bool = False) -> Tensor:
    """Rotates pairs of features of (..., tokens, heads, features), by tables of (positions, pairs).

    Feature i pairs with i + pairs or, if `interleaved`, 2i with 2i + 1. Features beyond the pairs are left alone.
    `positions` has x's leading shape; by default the tokens count from 0.
    """
    expect("x", x, FLOATS, ..., "tokens", "heads", "features")
    expect("cos", cos, FLOATS, "positions", "pairs")
    expect("sin", sin, FLOATS, *cos.shape)
    optional("positions", positions, INDICES, *x.shape[:-2])
    pairs = cos.shape[1]
    count("the pairs of cos", pairs, x.shape[-1] // 2)
    if positions is None and cos.shape[0] < x.shape[-3]:
        raise ArgumentError(f"cos: it has {cos.shape[0]} positions, but x has {x.shape[-3]} tokens")
    rows = slice(x.shape[-3]) if positions is None else positions
    axis, halves = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    cos, sin = (fg.expand_dims(table[rows][..., None, :], axis).to(fg.float32) for table in (cos, sin))
    paired = fg.reshape(x[..., : 2 * pairs], (*x.shape[:-1], *halves)).to(fg.float32)
    is_first = fg.expand_dims(fg.arange(2) == 0, -2 if interleaved else -1)
    turned = paired * cos + fg.flip(paired, axis=axis) * fg.where(is_first, -sin, sin)
    rotated = fg.reshape(turned.to(x.dtype), (*x.shape[:-1], 2 * pairs))
    return (rotated if 2 * pairs == x.shape[-1] else fg.concat([rotated, x[..., 2 * pairs :]], axis=-1)).named("out")
