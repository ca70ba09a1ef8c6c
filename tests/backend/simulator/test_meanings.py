"""The kinds of meaning that matrix instructions need, through small instructions that only these tests define."""

import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.errors import KernelFault
from flydsl.isa import table
from flydsl.isa.meaning import SHARED, Effect, Wavewide
from flydsl.targets import TARGETS
from tests.support.raw_kernels import instruction, launch, shared

pytestmark = pytest.mark.parametrize("target", ["sm_90"])


def start_adding(lanes, total, pointer):
    total = total + lanes.load(SHARED, pointer, np.int32, asynchronous="test")
    lanes.commit("test")
    return total


def finish_adding(lanes, total):
    lanes.wait("test", 0)
    return total


@pytest.fixture(autouse=True)
def _instructions(monkeypatch):
    table.entries(TARGETS["sm_90"])
    for name in "_by_name", "_by_spelling":
        monkeypatch.setattr(table, name, dict(getattr(table, name)))
    for name, meaning in {
        "prefix_sum": Wavewide(lambda x: x.cumsum(axis=1)),
        "start_adding": Effect(start_adding, data=(0,), registers="pending"),
        "finish_adding": Effect(finish_adding, data=(0,), registers="ready"),
    }.items():
        table.ptx(name, table.HOPPER, f"mov.b32 $0, $1; // {name}", ("i32",), meaning)


def prefix_sum(written, running, stored):
    @flyc.kernel
    def kernel(x: fx.Tensor, out: fx.Tensor):
        thread, register = fx.thread_idx.x, fx.make_rmem_tensor(1, fx.Int32)
        if thread < written:
            register[0] = x[thread]
        if thread < running:
            (total,) = instruction("prefix_sum", register[0])
            if thread < stored:
                out[thread] = total

    return kernel


def test_a_wave_wide_instruction(target):
    x, out = np.random.default_rng(0).integers(1, 99, 64).astype(np.int32), np.zeros(64, np.int32)
    launch(prefix_sum(written=40, running=64, stored=40), x, out, block=64)
    np.testing.assert_array_equal(out[:40], x.reshape(2, 32).cumsum(axis=1).ravel()[:40])
    with pytest.raises(KernelFault, match=r"undefined value: .*thread \(40, 0, 0\)"):
        launch(prefix_sum(written=40, running=64, stored=41), x, out, block=64)
    with pytest.raises(KernelFault, match="prefix_sum needs every lane"):
        launch(prefix_sum(written=64, running=40, stored=40), x, out, block=64)


def add_later(mistake):
    @flyc.kernel
    def kernel(out: fx.Tensor):
        thread, slot = fx.thread_idx.x, shared(64) + fx.thread_idx.x
        slot[0] = thread
        (early,) = instruction("start_adding", 100, slot)
        (early,) = instruction("start_adding", early, slot)
        if mistake == "early reuse":
            slot[0] = 0
        (total,) = instruction("finish_adding", early)
        slot[0] = 0
        out[thread] = early if mistake == "early use" else total

    return kernel


def test_an_asynchronous_instruction_poisons_its_result_and_locks_its_source(target):
    launch(add_later(None), out := np.zeros(64, np.int32), block=64)
    np.testing.assert_array_equal(out, 100 + 2 * np.arange(64))
    with pytest.raises(KernelFault, match=r"missing wait: .*has not been waited for"):
        launch(add_later("early use"), out, block=64)
    with pytest.raises(KernelFault, match=r"missing wait: .*may still be reading"):
        launch(add_later("early reuse"), out, block=64)
