"""The gradient of a large embedding table, of which a batch touches few rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from flydsl.torch import private

LARGE_TABLE = 1 << 23  # elements
ROWS_PER_INDEX = 4


def sum_touched_rows(
    decomposition: Callable[..., Any], grad: Any, indices: Any, rows: Any, padding_idx: Any, scale_grad_by_freq: bool
) -> Any:
    """Sums each row at the place of its first index, so that the table is written once, and never in float32."""
    count, features = indices.numel(), grad.shape[-1]
    conditions = rows * features >= LARGE_TABLE, count * ROWS_PER_INDEX <= rows, count > 0
    if scale_grad_by_freq or grad.itemsize > 2 or not all(map(private.statically_known_true, conditions)):
        return decomposition(grad, indices, rows, padding_idx, scale_grad_by_freq)
    flat = indices.reshape(-1).long()
    counts, row = (flat >= 0) & (flat < rows) & (flat != padding_idx), flat.clamp(0, rows - 1)
    places = torch.where(counts, torch.arange(count, device=flat.device), count)
    first = flat.new_full((rows,), count).scatter_reduce(0, row, places, "amin")
    sums = decomposition(grad.reshape(count, features), torch.where(counts, first[row], count), count + 1, count, False)
    return sums[first]
