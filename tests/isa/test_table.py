"""The table's own entries, wherever the target runs: on its GPU if there is one, and else on the simulator."""

import ctypes
import subprocess
import sys

import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl import isa
from flydsl.backend.devices.device import gpus
from flydsl.errors import TargetError
from flydsl.isa import table
from flydsl.targets import TARGETS
from tests.support.raw_kernels import instruction, launch, shared
from tests.support.targets import ISAS


@pytest.mark.parametrize("name", ISAS)
def test_every_entry_is_found_again_by_its_spelling(name):
    entries = [entry for entry in table.entries(TARGETS[name]) if entry.form]
    assert len(entries) > 10
    for entry in entries:
        assert table.recognize(entry.form, entry.spelling, name)[0] is entry
        assert entry.meaning is not None
        # The code generator has no parser for AMD assembly, so the only text that it takes is none.
        assert entry.form != "assembly" or TARGETS[name].vendor == "nvidia" or not entry.spelling


def test_a_missing_instruction_is_refused_by_name():
    assert not isa.has("cluster_wait", TARGETS["gfx942"])
    with pytest.raises(TargetError, match="gfx942 has no cluster_wait instruction; it needs gfx1250 or sm_90"):
        isa.emit("cluster_wait", TARGETS["gfx942"])


def test_the_table_loads_without_mlir():
    code = "import sys; from flydsl import isa, targets; isa.has('barrier', targets.TARGETS['sm_90']); "
    subprocess.run([sys.executable, "-c", code + "sys.exit('mlir' in sys.modules)"], check=True)


@pytest.mark.emulated
def test_indices_in_three_dimensions(target):
    grid, block = (2, 3, 2), (5, 4, 7)

    @flyc.kernel
    def kernel(out: fx.Tensor):
        (x, y, z), (i, j, k) = fx.block_idx, fx.thread_idx
        values = [x, y, z, i, j, k]
        for name in "grid_dim", "block_dim":
            values += [instruction(name, axis=axis)[0] for axis in (0, 1, 2)]
        for column, value in enumerate([*values, fx.lane_id()]):
            out[(z * 3 + y) * 2 + x, (k * 4 + j) * 5 + i, column] = value

    launch(kernel, out := np.full((12, 140, 13), -1, np.int32), grid=grid, block=block)
    wave = TARGETS[target].wave
    expected = [
        [[*b[::-1], *t[::-1], *grid, *block, number % wave] for number, t in enumerate(np.ndindex(block[::-1]))]
        for b in np.ndindex(grid[::-1])
    ]
    np.testing.assert_array_equal(out, expected)


def source_lane(mode, lane, offset, width):
    first = lane - lane % width
    wanted = {"xor": lane ^ offset, "up": lane - offset, "down": lane + offset, "idx": first + offset % width}[mode]
    return wanted if first <= wanted < first + width else lane


@pytest.mark.emulated
@pytest.mark.parametrize("mode", ["xor", "up", "down", "idx"])
def test_shuffles(target, mode):
    wave = TARGETS[target].wave
    offsets = (0, 1, 2, 3, 4, 7, 8, 13, 15, 16, 31, 32, 45)
    cases = [(offset, width) for width in (4, 16, wave) for offset in offsets if offset < width]

    @flyc.kernel
    def kernel(x: fx.Tensor, out: fx.Tensor):
        thread = fx.thread_idx.x
        for row, (offset, width) in enumerate(cases):
            for column, distance in enumerate((offset, x[1, thread] % width)):
                (out[row, column, thread],) = instruction("shuffle", x[0, thread], distance, mode=mode, width=width)

    x = np.random.default_rng(0).integers(0, 2**31, (2, 128)).astype(np.int32)
    launch(kernel, x, out := np.full((len(cases), 2, 128), -1, np.int32), block=128)
    for rows, (offset, width) in zip(out, cases, strict=True):
        for row, distances in zip(rows, ([offset] * 128, x[1] % width), strict=True):
            sources = [source_lane(mode, lane, distance, width) for lane, distance in enumerate(distances)]
            np.testing.assert_array_equal(row, x[0, sources], f"offset {offset}, width {width}")


@pytest.mark.emulated
def test_barriers_order_shared_memory(target):
    @flyc.kernel
    def kernel(x: fx.Tensor, out: fx.Tensor):
        thread, slots = fx.thread_idx.x, shared(512)
        slots[thread] = x[thread]
        fx.barrier()
        slots[256 + thread] = slots[255 - thread]
        fx.wave_barrier()
        out[thread] = slots[256 + (thread ^ 5)]

    x = np.random.default_rng(1).integers(0, 999, 256).astype(np.int32)
    launch(kernel, x, out := np.full(256, -1, np.int32), block=256)
    np.testing.assert_array_equal(out, x[::-1][np.arange(256) ^ 5])


@pytest.mark.parametrize("target", ["sm_90"])
def test_copies_mbarriers_and_named_barriers_across_a_cluster(target):
    """Each block fetches a row and sends it, reversed, to the next block of its cluster."""

    @flyc.kernel
    def kernel(x: fx.Tensor, out: fx.Tensor):
        thread, mine = fx.thread_idx.x, shared(132)
        inbox, landed, following = mine + 64, mine + 128, (fx.cluster_rank() + 1) % 4
        if thread == 0:
            instruction("mbarrier_init", landed, 64)
        fx.cluster_arrive()
        if thread < 16:
            instruction("cp_async.16", mine + 4 * thread, fx.get_iter(x) + 64 * fx.block_idx.x + 4 * thread)
        instruction("cp_async_commit")
        instruction("cp_async_wait", 0)
        instruction("named_barrier", 1, 64)
        fx.cluster_wait()
        fx.cluster_map(inbox, following)[thread] = mine[63 - thread]
        instruction("mbarrier_arrive_cluster", fx.cluster_map(landed, following))
        instruction("mbarrier_wait_cluster", landed, 0)
        out[fx.block_idx.x, thread] = inbox[thread]

    x = np.random.default_rng(2).integers(0, 999, (8, 64)).astype(np.int32)
    launch(kernel, x, out := np.full((8, 64), -1, np.int32), grid=8, block=64, cluster=(4, 1, 1))
    np.testing.assert_array_equal(out, np.roll(x.reshape(2, 4, 64), 1, axis=1).reshape(8, 64)[:, ::-1])


def test_printf(target, capfd):
    if TARGETS[target].vendor == "amd" and gpus("amd"):
        pytest.skip("printf does not print on an AMD GPU")

    @flyc.kernel
    def kernel(x: fx.Tensor):
        thread = fx.thread_idx.x
        if thread % 32 == 3:
            wide = (thread.to(fx.Int64) << 40, (-thread).to(fx.Uint32))
            fx.printf("thread {} has {}, {} and {}: 100%", -thread, x[thread], *wide)

    launch(kernel, np.arange(64, dtype=np.float32) / 4, block=64)
    ctypes.CDLL(None).fflush(None)
    lines = [line.split() for line in sorted(capfd.readouterr().out.splitlines())]
    assert [(line[1], float(line[3][:-1]), line[4], line[6], line[7]) for line in lines] == [
        (str(-thread), thread / 4, str(thread << 40), f"{2**32 - thread}:", "100%") for thread in (3, 35)
    ]
