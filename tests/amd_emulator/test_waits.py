"""Code objects whose waits were removed or weakened fault on the emulator."""

import re
import struct

import numpy as np
import pytest

import flydsl.expr as fx
from flydsl.backend.amd.elf import EXEC, read_sections
from tests.support.one_kernel import compiled, random

for package in ("hip", "tinygrad", "msgpack"):
    pytest.importorskip(package)

from tests.amd_emulator.isa_decode import disassemble  # noqa: E402
from tests.amd_emulator.isa_waits import MissingWait  # noqa: E402
from tests.amd_emulator.run_hsaco import CHIPS, Device, Module  # noqa: E402

THREADS, S_NOP = 128, 0xBF800000
X = random(4096, "int32")


def execute(arch, image):
    device = Device(arch, capacity=1 << 20)
    (kernel,) = Module(device, image).kernels.values()
    x, out = device.upload(X.tobytes()), device.allocate(X.nbytes)
    kernel.dispatch(1, THREADS, [struct.pack("<Q", address) for address in (x, out)])
    return device.view(out, 4 * THREADS).view(np.int32)


def faults(arch, image, wait, change):
    """For each instruction that matches `wait`, the message that a copy with that one changed gives, or None."""
    (text,) = (section for section in read_sections(image) if section.flags & EXEC)
    messages = []
    for address, (line, _) in disassemble(image, arch).items():
        if re.match(wait, line):
            patched, at = bytearray(image), address - text.addr + text.offset
            struct.pack_into("<I", patched, at, change(*struct.unpack_from("<I", image, at)))
            try:
                execute(arch, bytes(patched))
                messages.append(None)
            except MissingWait as error:
                messages.append(str(error))
    return messages


def shared_words():
    return fx.SharedAllocator().allocate(fx.Array[fx.Int32, THREADS]).peek()


def reverse(x, out):
    t, shared = fx.thread_idx.x, shared_words()
    shared[t] = x[t]
    fx.barrier()
    out[t] = shared[THREADS - 1 - t]


@pytest.mark.parametrize("arch", CHIPS)
def test_each_wait_of_a_trip_through_lds_is_needed(arch):
    image = compiled(reverse, arch, "int32", "int32", block=THREADS).image
    np.testing.assert_array_equal(execute(arch, image), X[:THREADS][::-1])
    scalar, vector, barrier, lds = faults(arch, image, r"s_wait(cnt |_.*(km|load|ds)cnt)", lambda word: S_NOP)
    assert "to come from `s_load" in scalar
    assert "to come from `global_load" in vector
    assert re.search("before a barrier: another wave's `ds_(write|store)", barrier)
    assert re.search("to come from `ds_(read|load)", lds)


@pytest.mark.parametrize(("arch", "unit"), [("gfx942", 1), ("gfx1100", 1 << 10), ("gfx1201", 1)])
def test_a_wait_that_leaves_one_load_too_many(arch, unit):
    def body(x, out):
        t = fx.thread_idx.x
        first, second = x[t], x[t + 512]
        fx.rocdl.sched_barrier(0)
        product = first * first
        fx.rocdl.sched_barrier(0)
        out[t] = product ^ second

    image = compiled(body, arch, "int32", "int32", block=THREADS).image
    np.testing.assert_array_equal(execute(arch, image), X[:THREADS] ** 2 ^ X[512 : 512 + THREADS])
    first, second = faults(arch, image, r"s_wait.*(vm|load)cnt", lambda word: word + unit)
    assert "v_mul" in first and "v_xor" in second


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.parametrize("own", [True, False])
def test_lds_is_read_before_a_load_into_it_has_finished(arch, own):
    def body(x, out):
        t, shared, one = fx.thread_idx.x, shared_words(), fx.make_layout(1, 1)
        atom = fx.make_copy_atom(fx.rocdl.BufferCopyLDS32b(), fx.Int32)
        fx.copy(atom, (fx.rocdl.make_buffer_tensor(x).iter + t).view(one), (shared.ptr + t).view(one))
        if fx.const_expr(not own):
            fx.barrier()
        out[t] = shared[t if own else t ^ 64]

    image = compiled(body, arch, "int32", "int32", block=THREADS).image
    np.testing.assert_array_equal(execute(arch, image), X[np.arange(THREADS) ^ (0 if own else 64)])
    (message,) = faults(arch, image, r"s_waitcnt vmcnt", lambda word: word | 15)
    assert "LDS byte" in message


def test_lds_is_overwritten_while_another_wave_still_reads_it():
    def body(x, out):
        t, shared = fx.thread_idx.x, shared_words()
        shared[t] = t
        fx.barrier()
        theirs = shared[t ^ 64]
        fx.barrier()
        shared[t] = 0
        fx.barrier()
        out[t] = theirs + shared[t ^ 1]

    image = compiled(body, "gfx942", "int32", "int32", block=THREADS).image
    np.testing.assert_array_equal(execute("gfx942", image), np.arange(THREADS) ^ 64)
    assert any("still reads" in str(message) for message in faults("gfx942", image, "s_waitcnt", lambda word: S_NOP))


@pytest.mark.parametrize("arch", CHIPS)
def test_a_barrier_at_the_head_of_a_loop_waits_for_the_last_turns_writes(arch):
    def body(x, out):
        t, shared = fx.thread_idx.x, fx.SharedAllocator().allocate(fx.Array[fx.Int32, 2 * THREADS]).peek()
        shared[t] = t
        fx.barrier()
        for turn in range(shared[3]):
            fx.barrier()
            shared[(turn + 1) % 2 * THREADS + t] = shared[turn % 2 * THREADS + (t ^ 64)] + 1
        fx.barrier()
        out[t] = shared[THREADS + t]

    image = compiled(body, arch, "int32", "int32", block=THREADS).image
    np.testing.assert_array_equal(execute(arch, image), (np.arange(THREADS) ^ 64) + 3)
