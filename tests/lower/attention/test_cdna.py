"""What only attention on MFMA has: its machine code, its two loops, and peaks that move late."""

import re

import numpy as np
import pytest

import flydsl.graph as fg
from benchmarks.amd_attention import measure
from flydsl.backend import simulator
from flydsl.schedule import FlashAttention
from tests.support.attention import assert_accurate, check, exact, operands
from tests.support.graphs import BF16, pinned, run


@pytest.mark.parametrize(("target", "matrix", "valu"), [("gfx942", 128, 280), ("gfx950", 64, 200)])
def test_the_causal_loop_at_head_size_128(target, matrix, valu):
    kernel, (_, loop), conflicts = measure(target, fg.bfloat16)
    used, text = kernel.resources, kernel.assembly
    assert (used.spills, used.scratch_bytes, conflicts or 0) == (0, 0, 0)
    assert used.registers <= 256 and used.blocks_per_unit * kernel.plan.warps >= 8
    assert loop.matrix == matrix and loop.valu <= valu
    assert min(loop.loads_in_flight) > 0 and "global_load_dword " not in text and "buffer_load" in text
    assert len(re.findall(r"v_mfma.*\n(?:\s*(?:;|ds_|s_).*\n)*\s*v_exp", text)) >= 16
    for instruction in (" lds\n", "ds_read_b64_tr_b16", "v_permlane32_swap"):
        assert (instruction in text) == (target == "gfx950")


@pytest.mark.emulated
@pytest.mark.parametrize(("target", "stages"), [("gfx942", 1), ("gfx950", 2), ("gfx950", 3)])
def test_scores_that_grow_slowly_leap_and_fall(target, stages):
    """The rows of the last tile walk over masked tiles, and then over whole ones from the first key on."""
    q, k, v, _ = operands(heads=1, queries=40, keys=237, depth=40, dtype=np.float16)
    q[..., 0], k[..., 0] = np.linspace(-8, 8, 40), np.repeat([3, 5, 6, 40, -30, 41, 0, 1], 32)[:237]
    plan = FlashAttention(br=32, bc=32, warps=2, stages=stages, splits=1)

    def mask(b, h, i, j):
        return i + 190 >= j

    def attention(*xs):
        out, lse = fg.flash_attention(*xs, mask_mod=mask, return_lse=True)
        return out.named("out"), lse

    with simulator.session(seed=stages):
        _, results = run(attention, q, k, v, target=target, schedule=pinned(plan))
    for result, expected in zip(results, exact(q, k, v, mask_mod=mask), strict=True):
        assert_accurate(result, expected)


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_what_lies_beside_keys_and_values_stays_out(target):
    q, k, v, _ = operands(heads=1, queries=9, keys=70, depth=24)
    wider = np.full((2, 1, 1, 128, 40), np.nan, BF16)
    wider[..., :70, :24] = k, v
    program, result = run(fg.flash_attention, q, *wider[..., :70, :24], target=target)
    assert program.source().count("Memory(") == 2
    assert_accurate(result, exact(q, k, v)[0])


@pytest.mark.emulated
@pytest.mark.parametrize("target", ["gfx950"])
def test_gradients_through_loads_into_lds(target):
    plan = FlashAttention(br=32, bc=32, warps=2, stages=2, splits=1)
    check("causal", operands(heads=2, key_heads=1, queries=100, keys=100), target, plan, gradients=True)
