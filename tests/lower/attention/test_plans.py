"""Skipped tiles, schedules, and the machine code of attention."""

import re
import subprocess

import numpy as np
import pytest

import flydsl.graph as fg
from benchmarks.amd_attention import measure
from flydsl.backend import simulator
from flydsl.backend.nvidia.ptxas import find_ptxas
from flydsl.errors import ScheduleError
from flydsl.lower import lower
from flydsl.schedule import FlashAttention, RowPipeline
from flydsl.targets import TARGETS
from tests.support.attention import operands
from tests.support.graphs import pinned


def lowered(function, *specs, target="sm_90", schedule=None):
    traced = fg.jit(lambda *xs: function(*xs).named("out")).trace(*specs)
    return lower(traced, TARGETS[target], schedule)


def specs(length=1024, depth=64, heads=4):
    return [fg.spec((2, heads, length, depth), fg.bfloat16)] * 3


def causal(q, k, v):
    return fg.flash_attention(q, k, v, causal=True)


MASKS = {
    "window": (lambda xp, h, q, k: (q >= k) & (q - k < 70), True),
    "prefix": (lambda xp, h, q, k: (q >= k) | (k < 100), True),
    "sinks": (lambda xp, h, q, k: (q >= k) & ((k < 4) | (q - k < 40)), False),
    "band for each head": (lambda xp, h, q, k: abs(q - k) <= 20 * h, True),
    "chunks": (lambda xp, h, q, k: q // 96 == k // 96, True),
    "strided": (lambda xp, h, q, k: ~(k % 128 > 10) & (xp.minimum(q, 200) != k), False),
    "product": (lambda xp, h, q, k: xp.where(q < 150, q * k < 9000, k > q), False),
}


@pytest.mark.parametrize("name", MASKS)
def test_lists_of_tiles_are_sound_and_for_simple_masks_exact(name):
    mask, is_exact = MASKS[name]

    def attention(*xs):
        return fg.flash_attention(*xs, mask_mod=lambda b, h, q, k: mask(fg, h, q, k))

    (step,) = lowered(attention, *specs(320), schedule=pinned(FlashAttention(br=64, bc=32, splits=1))).steps
    (table,) = (buffer.data for buffer in step.reads if buffer.role == "literal")
    kept = np.broadcast_to(mask(np, *np.indices((4, 320, 320))), (4, 320, 320)).reshape(4, 5, 64, 10, 32)
    ever, always = kept.any((2, 4)), kept.all((2, 4))
    table = np.broadcast_to(table[0], (4, 5, 12))
    for at in np.ndindex(4, 5):
        partial, total, *tiles = table[at]
        assert sorted(tiles) == list(range(10))
        assert always[at][tiles[partial:total]].all() and not ever[at][tiles[total:]].any()
    assert table[..., 1].sum() == ever.sum() if is_exact else table[..., 1].sum() < ever.size


def test_tiles_that_data_masks_are_skipped():
    q, k, v, _ = operands(heads=1, queries=16, keys=1024)
    function = fg.jit(lambda q, k, v, n: fg.flash_attention(q, k, v, key_lengths=n).named("out"))
    program = function.compile(q, k, v, np.array([0]), target="gfx942", schedule=pinned(FlashAttention(splits=1)))

    def sectors(length):
        with simulator.session() as run:
            program(q, k, v, np.array([length]))
        return run.total.sectors

    assert sectors(128) < sectors(1024) / 3


def test_memory_is_linear_at_65536_tokens():
    def gradients(q, k, v):
        return sum(fg.vjp(causal, q, k, v)[1](q))

    steps = lowered(gradients, *specs(65536, 128, heads=1)).steps
    assert max(buffer.size for step in steps for buffer in (*step.reads, *step.writes)) == 2 * 65536 * 128


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_directives(target):
    def schedule(s):
        out = s["out"]
        out.split(out.axes[2], 64)
        steps, _ = out.split(out.reduce_axes[0], 32)
        out.pipeline(steps, 3).rfactor(out.reduce_axes[0], 4)

    first, second = lowered(causal, *specs(), target=target, schedule=schedule).steps
    assert (first.plan.br, first.plan.bc, first.plan.stages, first.plan.splits) == (64, 32, 3, 4)
    assert first.writes[0] in second.reads


def test_a_recorded_schedule_gives_the_same_plans(target):
    function = fg.jit(lambda q, k, v, n: fg.flash_attention(q, k, v, key_lengths=n))
    arguments = (*specs(depth=16), fg.spec((2,), fg.int32))
    program = function.compile(*arguments, target=target)
    again = lower(function.trace(*arguments), TARGETS[target], program.schedule)
    assert [step.plan for step in again.steps] == [kernel.plan for kernel in program.kernels]
    assert "FlashAttention(" in str(program.schedule)


@pytest.mark.parametrize(
    ("target", "plan", "message"),
    [
        ("gfx942", FlashAttention(tma=True), "gfx942 has no TMA"),
        ("gfx942", FlashAttention(bc=48), "bc a multiple of 32"),
        ("gfx942", FlashAttention(bc=128, stages=4), "131,072 B of shared memory"),
        ("gfx942", FlashAttention(br=1024, warps=1), "more registers"),
        ("sm_90", FlashAttention(splits=40), "40 splits are too many"),
        ("sm_90", FlashAttention(br=96, tma=True), "br is 64, 128 or 192"),
        ("sm_90", RowPipeline(), "cannot hold attention"),
    ],
)
def test_refusals(target, plan, message):
    with pytest.raises(ScheduleError, match=message):
        lowered(causal, *specs(), target=target, schedule=pinned(plan))


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_cdna_kernels_have_no_spills_and_no_bank_conflicts_at_head_size_64(target):
    kernel, _, conflicts = measure(target, fg.bfloat16, 64)
    assert (kernel.resources.spills, kernel.resources.scratch_bytes, conflicts) == (0, 0, 0)


@pytest.mark.parametrize("depth", [64, 128])
def test_hopper_kernels_assemble_cleanly(depth, tmp_path):
    (kernel,) = fg.jit(causal).compile(*specs(4096, depth, heads=32), target="sm_90").kernels
    (tmp_path / "kernel.ptx").write_text(kernel.assembly)
    command = [find_ptxas() or pytest.skip("needs ptxas"), "-arch=sm_90a", "-v", "kernel.ptx"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert "wgmma" in kernel.assembly and " 0 bytes spill stores" in report
    assert "serialized" not in report and "ignored" not in report


def test_a_matrix_instruction_is_not_sunk_into_the_branch_of_a_masked_store():
    """With a single step of keys, no loop stands between the last product and the store."""
    q, k = fg.spec((1, 1, 43, 32), fg.float16), fg.spec((1, 1, 18, 32), fg.float16)
    (kernel,) = fg.jit(lambda q, k: fg.flash_attention(q, k, k)).compile(q, k, target="gfx1100").kernels
    events = re.findall(r"v_wmma|v_cmpx|s_and_saveexec|s_or_b32 exec_lo", kernel.assembly)
    before_products = {events[at - 1] for at, event in enumerate(events) if event == "v_wmma"}
    assert before_products == {"v_wmma", "s_or_b32 exec_lo"}


def test_an_order_that_attention_cannot_take_is_refused_at_its_line():
    def gradient(q, k, v):
        return fg.vjp(fg.flash_attention, q, k, v)[1](q)[1]

    def schedule(s):
        stage = s["attention_backward1"]
        stage.reorder(*(stage.axes[k] for k in (1, 2, 0, 3)))

    with pytest.raises(ScheduleError, match="in this order") as error:
        fg.jit(gradient).compile(*[fg.spec((2, 2, 64, 16), fg.bfloat16)] * 3, schedule=schedule)
    assert error.value.location.file == __file__
