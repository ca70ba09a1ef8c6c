"""Masks that model libraries build from dynamic sizes."""

import pytest
import torch
import torch.nn.functional as F
from transformers import masking_utils

from flydsl.torch.passes import masks

CAUSAL = masking_utils.causal_mask_function


def packed(positions):
    sequences = masking_utils.find_packed_sequence_indices(positions)
    return masking_utils.and_masks(CAUSAL, masking_utils.packed_sequence_mask_function(sequences))


@pytest.mark.parametrize(
    ("rule", "offset", "verdict"),
    [
        (packed, 0, True),
        (lambda positions: CAUSAL, 1, None),
        (lambda positions: packed(positions % 100), 0, None),
        (lambda positions: masking_utils.sliding_window_causal_mask_function(100), 0, None),
    ],
    ids=["one sequence", "shifted", "long sequences", "a long window"],
)
def test_only_a_mask_that_is_causal_at_every_size_is_dropped(monkeypatch, rule, offset, verdict):
    verdicts, real = [], masks.is_causal_at_any_size
    monkeypatch.setattr(masks, "is_causal_at_any_size", lambda mask: verdicts.append(real(mask)) or verdicts[-1])

    def function(q):
        batch, _, length, _ = q.shape
        positions = torch.arange(length, device=q.device)[None].expand(batch, -1)
        options = {"mask_function": rule(positions), "allow_is_causal_skip": False, "device": q.device}
        return F.scaled_dot_product_attention(
            q, q, q, masking_utils.sdpa_mask(batch, length, length, offset, **options)
        )

    q = torch.empty(2, 3, 9, 16, device="meta")
    torch._dynamo.mark_dynamic(q, 2)
    monkeypatch.setattr("flydsl.torch.run.execution.Runner.__call__", lambda self, arguments: [q])  # nothing is to run
    torch.compile(function, backend="flydsl", fullgraph=True)(q)
    assert verdicts == [verdict]
