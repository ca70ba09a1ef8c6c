"""AMD's ballots, lane reads and swaps, and the bare barrier."""

import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.errors import ArgumentError, TargetError
from flydsl.targets import TARGETS
from tests.support.raw_kernels import instruction, launch, shared


def words(*shape):
    return np.random.default_rng(0).integers(1, 2**31, shape).astype(np.int32)


@pytest.mark.emulated
@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
def test_ballot_readlane_and_the_bare_barrier(target):
    @flyc.kernel
    def kernel(x: fx.Tensor, out: fx.Tensor):
        thread, slots = fx.thread_idx.x, shared(128)
        if thread % 4 != 1:
            out[0, thread] = fx.rocdl.ballot(fx.Int64, x[thread] & 1)
        out[1, thread] = fx.rocdl.readlane(fx.Int32, x[thread], 19)
        fx.rocdl.s_setprio(1)
        slots[thread] = x[thread]
        fx.rocdl.s_waitcnt(lgkmcnt=0)
        fx.rocdl.s_barrier()
        fx.rocdl.s_nop(1)
        out[2, thread] = slots[127 - thread]

    x, wave, voting = words(128), TARGETS[target].wave, np.arange(128) % 4 != 1
    launch(kernel, x, out := np.full((3, 128), -7, np.int64), block=128)
    votes = np.packbits((x & 1 & voting).reshape(-1, wave), axis=1, bitorder="little").view(f"u{wave // 8}")
    np.testing.assert_array_equal(out[0], np.where(voting, votes.astype(np.int64).repeat(wave), -7))
    np.testing.assert_array_equal(out[1:], [x[19::wave].repeat(wave), x[::-1]])


@pytest.mark.parametrize("target", ["gfx950"])
def test_swaps_of_rows_and_halves(target):
    @flyc.kernel
    def kernel(x: fx.Tensor, out: fx.Tensor):
        lane = fx.thread_idx.x
        for row, swap in enumerate((fx.rocdl.permlane16_swap, fx.rocdl.permlane32_swap)):
            out[row, 0, lane], out[row, 1, lane] = swap(None, x[0, lane], x[1, lane])

    launch(kernel, x := words(2, 64), out := np.full((2, 2, 64), -7, np.int32), block=64)
    for swapped, size in zip(out, (16, 32), strict=True):  # a transpose of each 2 by 2 of (register, group)
        np.testing.assert_array_equal(swapped, x.reshape(2, -1, 2, size).transpose(2, 1, 0, 3).reshape(2, 64))


@pytest.mark.emulated
@pytest.mark.parametrize("target", ["gfx942"])
def test_dpp_keeps_or_zeroes_the_lanes_that_it_does_not_reach(target):
    cases = [(0x113, 15, 15, True), (0x102, 15, 15, False), (0x118, 0b0101, 0b1100, False), (0x142, 0b1010, 15, False)]

    @flyc.kernel
    def kernel(x: fx.Tensor, out: fx.Tensor):
        lane = fx.thread_idx.x
        for row, (*controls, zero) in enumerate(cases):
            (out[row, lane],) = instruction("dpp", x[0, lane], x[1, lane], *controls, fx.Boolean(zero))

    launch(kernel, x := words(2, 64), out := np.full((4, 64), -7, np.int32), block=64)
    old, new = x.reshape(2, 4, 16)
    expected = np.stack([np.zeros_like(old), old, old, old])
    expected[0, :, 3:], expected[1, :, :14], expected[2, ::2, 8:] = new[:, :13], new[:, 2:], new[::2, :8]
    expected[3, 1::2] = new[::2, 15:]
    np.testing.assert_array_equal(out, expected.reshape(4, 64))


@pytest.mark.parametrize("target", ["gfx942"])
@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: fx.rocdl.ballot(fx.Int32, True), ArgumentError, "a bit for each of 64 lanes"),
        (lambda: fx.rocdl.permlane32_swap(None, 1, 2), TargetError, "it needs gfx950"),
        (lambda: fx.rocdl.s_setprio(-1), ArgumentError, "priority"),
    ],
)
def test_refusals(target, call, error, words):
    @flyc.kernel
    def kernel(out: fx.Tensor):
        call()

    with pytest.raises(error, match=words):
        launch(kernel, np.zeros(1, np.int32))
