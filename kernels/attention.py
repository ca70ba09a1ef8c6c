"""Attention for serving and training. Tensors have their tokens before their heads, as projections leave them."""

from __future__ import annotations

import math
from typing import Any

import flydsl.graph as fg
from flydsl.errors import ArgumentError
from flydsl.graph import Tensor
from flydsl.kernels import paged_attention
from flydsl.kernels._checks import FLOATS, HALVES, INDICES, count, expect, multiple, optional

MAX_FEATURES = 256
_WAVES = 4096  # that decoding aims at: enough to keep any card's memory busy
_FEWEST_KEYS = 128  # of a split, or its partial result would cost as much as its keys


def _attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, window: int | None, ahead: Any, **options: Any) -> Tensor:
    """`ahead(batch)` counts the keys that come before the first query's own."""
    if window is not None:
        count("window", window)
        if not causal:
            raise ArgumentError("window: it counts back from each query, so it needs causal=True")

    def keeps(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        behind = query + ahead(batch) - key
        return behind >= 0 if window is None else (behind >= 0) & (behind < window)

    q, k, v = (fg.moveaxis(x, 1, 2) for x in (q, k, v))
    return fg.moveaxis(fg.flash_attention(q, k, v, mask_mod=keeps if causal else None, **options), 2, 1)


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
    return _attend(q, k, v, causal, window, lambda _: k.shape[1] - q.shape[1], scale=scale)


def _padded(x: Tensor, starts: Tensor, longest: int) -> Tensor:
    """Past its end a sequence repeats its last token, so that no other's values reach it."""
    tokens = fg.minimum(starts[:-1, None] + fg.arange(longest, dtype=fg.int32), starts[1:, None] - 1)
    return x[fg.maximum(tokens, 0)]


@fg.jit
def varlen_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    max_queries: int,
    max_keys: int,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
) -> Tensor:
    """`prefill` for sequences that lie end to end in (tokens, heads, features), and are no longer than the two limits.

    The starts rise from 0, and have one more entry for the end. Tokens after that end give zeros.
    """
    expect("q", q, FLOATS, "tokens", "heads", "features")
    expect("k", k, (q.dtype,), "keys", "key heads", q.shape[2])
    expect("v", v, (q.dtype,), *k.shape[:2], "features")
    expect("query_starts", query_starts, INDICES, "sequences + 1")
    expect("key_starts", key_starts, INDICES, *query_starts.shape)
    multiple("query_starts", "the number of sequences", query_starts.shape[0] - 1, 1)
    count("max_queries", max_queries)
    count("max_keys", max_keys)
    query_starts, key_starts = query_starts.to(fg.int32), key_starts.to(fg.int32)
    queries, keys = (starts[1:] - starts[:-1] for starts in (query_starts, key_starts))
    ahead, (k, v) = keys - queries, (_padded(x, key_starts, max_keys) for x in (k, v))
    options: dict[str, Any] = {"scale": scale, "query_lengths": queries, "key_lengths": keys}
    padded = _attend(_padded(q, query_starts, max_queries), k, v, causal, window, lambda s: ahead[s], **options)

    tokens = fg.arange(q.shape[0], dtype=fg.int32)
    sequence = fg.sum(tokens[:, None] >= query_starts[1:-1], axis=1, dtype=fg.int32)
    result = padded[sequence, fg.minimum(tokens - query_starts[sequence], max_queries - 1)]
    # A sequence that breaks the limits cannot raise without the host's waiting, so it gives NaN.
    fits = ((queries <= max_queries) & (keys <= max_keys))[sequence]
    return fg.where((tokens < query_starts[-1])[:, None, None], fg.where(fits[:, None, None], result, math.nan), 0)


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

    The caches are contiguous (pages, page size, key heads, features). `splits` waves share each head's keys.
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
    room = page_table.shape[1] * keys.shape[1]
    if not sequences or not room:
        return fg.zeros_like(q)
    if splits is None:
        splits = max(min(-(-_WAVES // (sequences * keys.shape[2])), room // _FEWEST_KEYS), 1)
    count("splits", splits)
    scale = (features**-0.5 if scale is None else float(scale)) * math.log2(math.e)

    out = tuple(fg.spec((sequences, heads, splits, width), fg.float32) for width in (features, 2))
    partial, statistics = fg.kernel_call(paged_attention.launch, q, keys, values, page_table, lengths, scale, out=out)
    peaks, totals = statistics[..., :1], statistics[..., 1:]
    shares = fg.where(peaks == -math.inf, 0, fg.exp2(peaks - fg.max(peaks, axis=2, keepdims=True)))
    total = fg.sum(shares * totals, axis=2)
    return fg.where(total == 0, 0, fg.sum(shares * partial, axis=2) / total).to(q.dtype).named("out")


@fg.jit(donate={"keys": 0, "values": 1})
def append_to_cache(keys: Tensor, values: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """Writes (tokens, key heads, features) into the caches, in place. A slot is page * page size + place."""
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
