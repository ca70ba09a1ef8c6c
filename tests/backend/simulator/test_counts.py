import math

import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.backend import simulator
from flydsl.errors import Location
from flydsl.targets import TARGETS
from tests.support.raw_kernels import launch, marked_line, shared


@pytest.mark.parametrize("stride", [0, 1, 2, 32, 33])
def test_bank_conflicts_are_counted_by_line(target, stride):
    @flyc.kernel
    def kernel(out: fx.Tensor):
        slots = shared(128 * 33)
        slots[fx.thread_idx.x] = 1  # plain
        fx.barrier()
        slots[fx.thread_idx.x * stride] = 2  # strided

    with simulator.session() as counts:
        launch(kernel, np.zeros(1, np.int32), grid=3, block=128)
    wave, banks = TARGETS[target].wave, TARGETS[target].banks
    lanes = min(wave, banks)
    ways = max(1, lanes * math.gcd(stride, banks) // banks) if stride else 1
    plain, strided = (counts.lines[Location(__file__, line)] for line in (marked_line("plain"), marked_line("strided")))
    assert (plain.shared_requests, plain.bank_conflicts) == (384 // wave, 0)
    assert (strided.shared_requests, strided.bank_conflicts) == (384 // wave, 384 // lanes * (ways - 1))
    assert counts.total.bank_conflicts == strided.bank_conflicts


@pytest.mark.parametrize("target", ["sm_90"])
@pytest.mark.parametrize(("swizzle", "conflicts"), [(0, 28), (7, 0)])
def test_a_swizzle_removes_the_conflicts_of_wide_accesses(target, swizzle, conflicts):
    @flyc.kernel
    def kernel(out: fx.Tensor):
        row, registers = fx.thread_idx.x, fx.make_rmem_tensor(4, fx.Int32)
        registers.fill(1)
        chunk = (shared(32 * 32) + row * 32 + (row & swizzle) * 4).view(fx.make_layout(4, 1))
        fx.copy(fx.make_copy_atom(fx.UniversalCopy128b(), fx.Int32), registers, chunk)

    with simulator.session() as counts:
        launch(kernel, np.zeros(1, np.int32), block=32)
    assert (counts.total.shared_requests, counts.total.bank_conflicts) == (1, conflicts)


def test_a_transpose_is_uncoalesced_on_one_side(target):
    @flyc.kernel
    def transpose(x: fx.Tensor, out: fx.Tensor):
        value = x[fx.block_idx.x, fx.thread_idx.x]  # rows
        out[fx.thread_idx.x, fx.block_idx.x] = value  # columns

    x, out = np.random.default_rng(0).random((64, 64), np.float32), np.zeros((64, 64), np.float32)
    with simulator.session() as counts:
        launch(transpose, x, out, grid=64, block=64)
    np.testing.assert_array_equal(out, x.T)
    requests = 64 * 64 // TARGETS[target].wave
    rows, columns = (counts.lines[Location(__file__, line)] for line in (marked_line("rows"), marked_line("columns")))
    assert (rows.global_requests, rows.uncoalesced) == (requests, 0)
    assert (columns.global_requests, columns.uncoalesced, columns.sectors) == (requests, requests, 64 * 64)
    assert counts.report().splitlines()[2].split() == [
        f"test_counts.py:{marked_line('columns')}",
        *map(str, (0, 0, requests, requests, 4096)),
    ]


@pytest.mark.parametrize(
    ("target", "partners"),
    [
        ("gfx942", [1, 2, 3, 20, 21, 22, 23]),
        ("gfx1100", [1, 2, 3, 20, 21, 22, 23]),
        ("gfx950", [1, 2, 3, 12, 13, 14, 15, *range(20, 28)]),
        ("gfx1201", [*range(1, 8)]),
        ("sm_90", [*range(1, 8)]),
    ],
)
def test_which_lanes_a_wide_read_serves_with_lane_zero(target, partners):
    @flyc.kernel
    def kernel(other: fx.Tensor):
        lane, registers, slots = fx.thread_idx.x, fx.make_rmem_tensor(4, fx.Int32), shared(128)
        if lane == 0 or lane == other[0]:
            chunk = (slots + (lane != 0) * 64).view(fx.make_layout(4, 1))
            fx.copy(fx.make_copy_atom(fx.UniversalCopy128b(), fx.Int32), chunk, registers)

    def conflicts(other):
        with simulator.session() as counts:
            launch(kernel, np.array([other], np.int32), block=64)
        return counts.total.bank_conflicts

    assert [other for other in range(1, 40) if conflicts(other)] == partners
