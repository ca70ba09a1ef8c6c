"""Mixture of experts. Every shape is fixed and every count stays on the device, so nothing waits for the host."""

from __future__ import annotations

from typing import Any, NamedTuple

import flydsl.graph as fg
from flydsl.graph import Tensor
from flydsl.kernels._checks import FLOATS, HALVES, INDICES, count, expect, multiple, no_gradient, one_of
from flydsl.kernels._epilogue import ACTIVATIONS
from flydsl.kernels.moe import grouped_gemm, token_sort

TILE_ROWS = (64, 128)


class Sorted(NamedTuple):
    """Each expert's tokens, in their order, fill whole tiles of rows. An expert without tokens has no tile."""

    slots: Tensor  # (tokens, k): the row that each choice went to, counted over all tiles, or -1
    tokens: Tensor  # (tiles, rows): the token in each row; -1 in the padding
    owners: Tensor  # (tiles,): the expert of each tile
    used: Tensor  # (1,): how many tiles, from the first on, have tokens


@fg.jit
def route(logits: Tensor, k: int, renormalize: bool = True) -> tuple[Tensor, Tensor]:
    """The float32 softmax weights and int32 numbers of each token's `k` best experts: best first, lowest among equals.

    With `renormalize`, the softmax is over those alone.
    """
    expect("logits", logits, FLOATS, "tokens", "experts")
    count("k", k, logits.shape[1])
    best, experts = fg.top_k(logits, k)
    wide, chosen = logits.to(fg.float32), best.to(fg.float32)
    weights = fg.softmax(chosen) if renormalize else fg.exp(chosen - fg.logsumexp(wide, axis=-1, keepdims=True))
    return weights, experts.to(fg.int32)


@fg.jit
def sort_tokens(experts: Tensor, num_experts: int, tile_rows: int = 128) -> Sorted:
    """A stable counting sort of the (tokens, k) choices. One outside 0 to `num_experts` - 1 is left out."""
    expect("experts", experts, INDICES, "tokens", "k")
    count("num_experts", num_experts, token_sort.MAX_EXPERTS)
    one_of("tile_rows", tile_rows, TILE_ROWS)
    choices = experts.shape[0] * experts.shape[1]
    multiple("experts", "the number of choices", choices, 1)
    tiles = (choices + min(num_experts, choices) * (tile_rows - 1)) // tile_rows
    out = tuple(fg.spec(shape, fg.int32) for shape in (experts.shape, (tiles, tile_rows), (tiles,), (1,)))
    return Sorted(*fg.kernel_call(token_sort.launch, experts, num_experts, static=True, out=out))


@fg.jit
def grouped_linear(
    x: Tensor, weights: Tensor, owners: Tensor, used: Tensor, gate: str | None = None, tokens: Tensor | None = None
) -> Tensor:
    """`x[t] @ weights[owners[t]].T` for the first `used[0]` tiles. The other tiles of the result are undefined.

    With a `gate`, that activation of the first half of the columns multiplies the second half. With `tokens`, `x` is
    (tokens, K), and tile t is its rows `tokens[t]`, with zeros for a negative number.
    """
    if tokens is None:
        expect("x", x, HALVES, "tiles", "rows", "K")
    else:
        expect("x", x, HALVES, "tokens", "K")
        multiple("x", "the number of tokens", x.shape[0], 1)
        expect("tokens", tokens, (fg.int32,), "tiles", "rows")
    name, tiled = ("x", x) if tokens is None else ("tokens", tokens)
    (tiles, rows), k = tiled.shape[:2], x.shape[-1]
    multiple(name, "the number of tiles", tiles, 1)
    one_of(f"the rows in a tile of {name}", rows, TILE_ROWS)
    multiple("x", "K", k, grouped_gemm.WIDTH)
    one_of("gate", gate, list(ACTIVATIONS))
    expect("weights", weights, (x.dtype,), "experts", "N", k)
    parts = 1 if gate is None else 2
    multiple("weights", "N", weights.shape[1], parts * grouped_gemm.WIDTH)
    multiple("weights", "the number of experts", weights.shape[0], 1)
    expect("owners", owners, (fg.int32,), tiles)
    expect("used", used, (fg.int32,), 1)
    out, refuse = fg.spec((tiles, rows, weights.shape[1] // parts), x.dtype), no_gradient("an expert's product")

    def product(x: Tensor, tokens: Tensor | None = None) -> Any:
        return fg.kernel_call(
            grouped_gemm.launch, x, tokens, weights, owners, used, gate, static=True, out=out, vjp=refuse
        )

    if tokens is None:
        result: Tensor = product(x)
        return result
    gathered = fg.where(tokens[..., None] < 0, 0, x[fg.maximum(tokens, 0)])
    return fg.per_target(product(gathered), sm_90=product(x, tokens))


@fg.jit
def combine(y: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    """Each token's weighted sum of its rows of `y`, in float32 and in a fixed order. A slot of -1 adds nothing."""
    expect("y", y, FLOATS, "tiles", "rows", "features")
    expect("slots", slots, INDICES, "tokens", "k")
    expect("weights", weights, FLOATS, *slots.shape)
    rows = fg.reshape(y, (y.shape[0] * y.shape[1], y.shape[2]))
    total = fg.zeros((slots.shape[0], y.shape[2]), dtype=fg.float32)
    for rank in range(slots.shape[1]):
        term = rows[fg.maximum(slots[:, rank], 0)].to(fg.float32) * weights[:, rank, None]
        total += fg.where(slots[:, rank, None] >= 0, term, 0)
    return total.to(y.dtype).named("out")


@fg.jit
def apply_experts(x: Tensor, weights: Tensor, experts: Tensor, up: Tensor, down: Tensor, gate: str = "silu") -> Tensor:
    """The weighted sum of the chosen experts' gated MLPs, for choices that any router made.

    `up` is (experts, 2 * inner, hidden), with the gate's rows first, and `down` is (experts, hidden, inner).
    """
    expect("x", x, HALVES, "tokens", "hidden")
    expect("experts", experts, INDICES, x.shape[0], "k")
    expect("weights", weights, FLOATS, *experts.shape)
    expect("down", down, (x.dtype,), "experts", x.shape[1], "inner")
    expect("up", up, (x.dtype,), down.shape[0], 2 * down.shape[2], x.shape[1])
    multiple("x", "the hidden size", x.shape[1], grouped_gemm.WIDTH)
    multiple("down", "the inner size", down.shape[2], grouped_gemm.WIDTH)
    one_of("gate", gate, [name for name in ACTIVATIONS if name])
    choices = experts.shape[0] * experts.shape[1]
    if not choices:
        return fg.zeros_like(x)
    # Small tiles waste less on padding while most experts fit into one.
    order = sort_tokens(experts, down.shape[0], TILE_ROWS[choices > TILE_ROWS[0] * 3 // 4 * down.shape[0]])
    inner = grouped_linear(x, up, order.owners, order.used, gate, order.tokens)
    result: Tensor = combine(grouped_linear(inner, down, order.owners, order.used), order.slots, weights)
    return result


@fg.jit
def moe(
    x: Tensor, logits: Tensor, up: Tensor, down: Tensor, k: int, gate: str = "silu", renormalize: bool = True
) -> Tensor:
    """A whole layer: `route`, then `apply_experts`."""
    expect("x", x, HALVES, "tokens", "hidden")
    expect("down", down, (x.dtype,), "experts", x.shape[1], "inner")
    expect("logits", logits, FLOATS, x.shape[0], down.shape[0])
    result: Tensor = apply_experts(x, *route(logits, k, renormalize), up, down, gate)
    return result
