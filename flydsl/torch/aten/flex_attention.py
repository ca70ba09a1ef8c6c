"""FlexAttention, as a step of an embedded graph. Its callbacks are embedded graphs of scalars."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import flydsl.graph as fg
from flydsl.graph import Tensor
from flydsl.graph.ops.attention import attend
from flydsl.graph.ops.attention_scores import log_sum_exp
from flydsl.sizes import upper_bound
from flydsl.torch.aten.table import lowers

_PARTIAL, _FULL = 1, 2
_MOST_COMPARED = 1 << 21


def _kinds(lists: Sequence[Tensor], columns: Any) -> Tensor:
    """For each block of scores: 0, `_PARTIAL` or `_FULL`. `lists` are the counts and the numbers of those two kinds."""
    parts = []
    for kind, counts, listed in zip((_PARTIAL, _FULL), lists[::2], lists[1::2], strict=False):
        counts_here = (fg.arange(listed.shape[-1]) < counts[..., None]) & (listed >= 0) & (listed < columns)
        parts.append((fg.where(counts_here, listed, 0), fg.where(counts_here, kind, 0).to(fg.int32)))
    numbers, kinds = (fg.concat(each, -1) for each in zip(*parts, strict=True))
    if upper_bound(numbers.size * columns) <= _MOST_COMPARED:  # which is one launch, where a scatter is two
        return fg.max(fg.where(numbers[..., None, :] == fg.arange(columns)[:, None], kinds[..., None, :], 0), -1)
    table = fg.zeros((*lists[0].shape, columns), dtype=fg.int32)
    return fg.put_along_axis(table, numbers, kinds, -1, combine="maximum")


@lowers("flex_attention", namespace="flydsl")
def flex_attention(
    outs: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    score_mod: Callable[..., list[Tensor]],
    score_captures: Sequence[Tensor],
    mask_mod: Callable[..., list[Tensor]],
    mask_captures: Sequence[Tensor],
    lists: Sequence[Tensor],
    block: Sequence[int],
    wants_maxima: bool,
) -> list[Tensor]:
    """The result, and each row's log-sum-exp and maximum in base 2. `mask_mod` counts only in partial blocks."""
    k, v = (fg.broadcast_to(x, (q.shape[0], *x.shape[1:])) for x in (k, v))
    kinds = _kinds(lists, -(-k.shape[2] // block[1])) if lists else None

    def keeps(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        kept = fg.astype(mask_mod(batch, head, query, key, *mask_captures)[0], fg.bool)
        if kinds is None:
            return kept
        layer = (
            0 if n == 1 else at if n == whole else at % n
            for at, n, whole in zip((batch, head), kinds.shape, q.shape, strict=False)
        )
        kind = kinds[(*layer, query // block[0], key // block[1])]
        return (kind == _FULL) | ((kind == _PARTIAL) & kept)

    attended = attend(q, k, v, False, scale, lambda *xs: score_mod(*xs, *score_captures)[0], keeps)
    node = attended[0].value.node
    node.attrs |= {"exact_max": wants_maxima, "hides_padding": False}
    maxima = fg.stop_gradient(attended[1] * node.attrs["gain"])
    return [attended[0], log_sum_exp(attended) * math.log2(math.e), maxima * math.log2(math.e)]
