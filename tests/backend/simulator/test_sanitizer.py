"""A planted example of each kind of fault, beside the nearest correct kernel."""

import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.backend import simulator
from flydsl.errors import ArgumentError, KernelFault
from flydsl.targets import TARGETS
from tests.support.raw_kernels import instruction, launch, marked_line, shared

on_hopper = pytest.mark.parametrize("target", ["sm_90"])


def numbers(count):
    return np.random.default_rng(0).integers(1, 1000, count).astype(np.int32)


def poisoned(count):
    return np.full(count, -7, np.int32)


def fault_of(kernel, *arrays, **geometry):
    with pytest.raises(KernelFault) as caught:
        launch(kernel, *arrays, **geometry)
    fault = caught.value
    assert fault.location.file == __file__
    assert f"test_sanitizer.py:{fault.location.line}: {fault.kind}: " in str(fault)
    assert f"block {fault.block}, thread {fault.thread}" in str(fault)
    return fault


def test_a_store_past_the_end_is_caught_and_not_made(target):
    @flyc.kernel
    def fill(out: fx.Tensor):
        out[fx.block_idx.x * 64 + fx.thread_idx.x] = 1  # here

    room = poisoned(128)
    fault = fault_of(fill, room[:100], grid=2, block=64)
    assert (fault.kind, fault.location.line) == ("out of bounds", marked_line("here"))
    assert (fault.block, fault.thread, fault.address) == ((1, 0, 0), (36, 0, 0), room.ctypes.data + 400)
    assert "at byte 400 of" in str(fault)
    assert (room[100:] == -7).all()


def test_running_from_one_argument_into_the_next_is_out_of_bounds(target):
    @flyc.kernel
    def shift(x: fx.Tensor, out: fx.Tensor):
        out[fx.thread_idx.x] = x[fx.thread_idx.x + 2]

    room = numbers(128)
    fault = fault_of(shift, room[:64], room[64:], block=64)
    assert (fault.kind, fault.thread) == ("out of bounds", (62, 0, 0))


def test_a_read_only_array_is_never_written(target):
    @flyc.kernel
    def fill(out: fx.Tensor):
        out[fx.thread_idx.x] = 1

    out = poisoned(64)
    out.flags.writeable = False
    assert fault_of(fill, out, block=64).kind == "read-only memory"
    assert (out == -7).all()


def test_running_from_one_shared_array_into_the_next_is_out_of_bounds(target):
    @flyc.kernel
    def overrun(out: fx.Tensor):
        allocator = fx.SharedAllocator()
        first, second = (allocator.allocate(fx.Array[fx.Int32, 64]).peek() for _ in "ab")
        second[fx.thread_idx.x] = 0
        first[fx.thread_idx.x + 1] = 1  # here

    fault = fault_of(overrun, poisoned(64), block=64)
    assert (fault.kind, fault.location.line, fault.thread) == ("out of bounds", marked_line("here"), (63, 0, 0))


def test_dynamic_shared_memory_ends_where_the_launch_says(target):
    @flyc.kernel
    def fill(out: fx.Tensor):
        fx.get_dyn_shared(fx.Int32)[fx.thread_idx.x] = 1

    launch(fill, poisoned(1), block=64, smem=256)
    fault = fault_of(fill, poisoned(1), block=64, smem=252)
    assert (fault.kind, fault.thread, fault.address) == ("out of bounds", (63, 0, 0), 252)


def test_registers_indexed_at_run_time(target):
    @flyc.kernel
    def pick(index: fx.Tensor, out: fx.Tensor):
        registers = fx.make_rmem_tensor(4, fx.Int32)
        for k in fx.range_constexpr(3):
            registers[k] = fx.thread_idx.x * 10 + k
        out[fx.thread_idx.x] = registers[index[fx.thread_idx.x]]

    index, out = numbers(64) % 3, poisoned(64)
    launch(pick, index, out, block=64)
    np.testing.assert_array_equal(out, np.arange(64) * 10 + index)
    for bad, kind in (3, "undefined value"), (4, "out of bounds"), (-1, "out of bounds"):
        index[9] = bad
        fault = fault_of(pick, index, out, block=64)
        assert (fault.kind, fault.thread) == (kind, (9, 0, 0))


def test_a_misaligned_wide_copy(target):
    @flyc.kernel
    def copy(x: fx.Tensor):
        source = (fx.get_iter(x) + fx.thread_idx.x * 2).view(fx.make_layout(4, 1))
        registers = fx.make_rmem_tensor(4, fx.Int32)
        fx.copy(fx.make_copy_atom(fx.UniversalCopy128b(), fx.Int32), source, registers)  # here

    x = numbers(256)
    fault = fault_of(copy, x, block=64)
    assert (fault.kind, fault.location.line) == ("misaligned access", marked_line("here"))
    assert (fault.thread, fault.address) == ((1, 0, 0), x.ctypes.data + 8)


@pytest.mark.parametrize("use", ["global memory", "the address of a load", "a branch"])
def test_an_unwritten_register_matters_only_where_it_is_used(target, use):
    def build(limit):
        @flyc.kernel
        def kernel(x: fx.Tensor, out: fx.Tensor):
            thread = fx.thread_idx.x
            registers = fx.make_rmem_tensor(2, fx.Int32)  # made
            if thread < 40:
                registers[1] = x[thread]
            value = (registers.load() * 3)[1] % 64
            if thread < limit:
                if use == "global memory":
                    out[thread] = value
                elif use == "the address of a load":
                    out[thread] = x[value]
                elif value > 5:
                    out[thread] = 1

        return kernel

    launch(build(40), numbers(64), poisoned(64), block=64)
    fault = fault_of(build(41), numbers(64), poisoned(64), block=64)
    assert (fault.kind, fault.thread) == ("undefined value", (40, 0, 0))
    assert f"unwritten register (from test_sanitizer.py:{marked_line('made')}) reaches {use}" in str(fault)


def test_selecting_away_an_undefined_value_is_fine(target):
    @flyc.kernel
    def kernel(x: fx.Tensor, out: fx.Tensor):
        thread, slots = fx.thread_idx.x, shared(64)
        if thread < 40:
            slots[thread] = x[thread]
        fx.barrier()
        value = slots[63 - thread]
        out[thread] = fx.where(thread >= 24, value, 0)
        if (thread >= 24) & (value > 500):
            out[thread] = 500

    x, out = numbers(64), poisoned(64)
    launch(kernel, x, out, block=64)
    np.testing.assert_array_equal(out, np.minimum(np.where(np.arange(64) < 40, x, 0), 500)[::-1])


def test_unwritten_shared_memory_is_followed_through_memory_and_shuffles(target):
    @flyc.kernel
    def kernel(out: fx.Tensor):
        thread, slots = fx.thread_idx.x, shared(128)
        if thread != 5:
            slots[thread] = thread
        slots[64 + thread] = slots[thread] + 1  # read
        fx.barrier()
        out[thread] = fx.shuffle_xor(slots[127 - thread], 1, 32)  # here

    out = poisoned(64)
    fault = fault_of(kernel, out, block=64)
    assert (fault.kind, fault.location.line) == ("undefined value", marked_line("here"))
    assert (fault.thread, fault.address) == ((59, 0, 0), out.ctypes.data + 59 * 4)
    assert f"unwritten shared memory (read at test_sanitizer.py:{marked_line('read')})" in str(fault)


def test_half_a_word_may_be_undefined(target):
    def build(half):
        @flyc.kernel
        def kernel(out: fx.Tensor):
            thread, slots = fx.thread_idx.x, shared(128, fx.Int16)
            slots[2 * thread] = thread
            pair = (slots + 2 * thread).view(fx.make_layout(2, 1)).load()
            out[thread] = pair[half]

        return kernel

    launch(build(0), out := poisoned(64), block=64)
    np.testing.assert_array_equal(out, np.arange(64))
    assert fault_of(build(1), out, block=64).kind == "undefined value"


def test_an_atomic_sum_into_unwritten_shared_memory(target):
    @flyc.kernel
    def kernel(out: fx.Tensor):
        total = shared(1)
        fx.atomic_add(total, 1)
        fx.barrier()
        out[fx.thread_idx.x] = total[0]

    assert fault_of(kernel, poisoned(64), block=64).kind == "undefined value"


def test_a_shuffle_from_a_lane_that_is_switched_off(target):
    @flyc.kernel
    def kernel(out: fx.Tensor):
        if fx.thread_idx.x < 21:
            out[fx.thread_idx.x] = fx.shuffle_xor(fx.thread_idx.x, 1, 32)

    fault = fault_of(kernel, poisoned(64), block=64)
    assert (fault.kind, fault.thread) == ("undefined value", (20, 0, 0))


def test_a_barrier_lost_under_a_guard(target):
    def build(synchronize):
        @flyc.kernel
        def reverse(x: fx.Tensor, out: fx.Tensor):
            thread, slots = fx.thread_idx.x, shared(96)
            if thread < 96:
                slots[thread] = x[thread]  # write
            if synchronize:
                fx.barrier()
            if thread < 96:
                out[thread] = slots[95 - thread]  # here

        return reverse

    x, out = numbers(96), poisoned(96)
    launch(build(True), x, out, block=128)
    np.testing.assert_array_equal(out, x[::-1])
    fault = fault_of(build(False), x, out, block=128)
    assert (fault.kind, fault.location.line, fault.thread, fault.address) == (
        "race",
        marked_line("here"),
        (0, 0, 0),
        380,
    )
    assert f"thread (95, 0, 0) wrote at test_sanitizer.py:{marked_line('write')}" in str(fault)


@pytest.mark.parametrize("writer", [0, 70, 127])
def test_overwriting_what_others_may_still_be_reading(target, writer):
    def build(synchronize):
        @flyc.kernel
        def kernel(out: fx.Tensor):
            slot, total = shared(1), fx.Int32(0)
            for turn in range(3):
                if fx.thread_idx.x == writer:
                    slot[0] = turn  # here
                fx.barrier()
                total += slot[0]
                if synchronize:
                    fx.barrier()
            out[fx.thread_idx.x] = total

        return kernel

    launch(build(True), out := poisoned(128), block=128)
    assert (out == 3).all()
    fault = fault_of(build(False), out, block=128)
    assert (fault.kind, fault.location.line, fault.thread) == ("race", marked_line("here"), (writer, 0, 0))


def test_an_earlier_reader_is_remembered_behind_the_writers_own_read(target):
    @flyc.kernel
    def kernel(out: fx.Tensor):
        slot = shared(1)
        slot[0] = 1
        fx.barrier()
        if fx.thread_idx.x == 100:
            out[1] = slot[0]
        if fx.thread_idx.x == 0:
            slot[0] = slot[0] + slot[0]

    assert "thread (100, 0, 0) read" in str(fault_of(kernel, poisoned(2), block=128))


def test_lanes_may_write_one_address_only_if_they_agree(target):
    @flyc.kernel
    def kernel(x: fx.Tensor):
        shared(1)[0] = x[fx.thread_idx.x]

    launch(kernel, poisoned(128), block=128)
    assert fault_of(kernel, numbers(128), block=128).kind == "race"


def test_only_nvidia_needs_a_barrier_within_a_wave(target):
    def build(synchronize):
        @flyc.kernel
        def kernel(out: fx.Tensor):
            thread, slots = fx.thread_idx.x, shared(128)
            slots[thread] = thread
            if synchronize:
                fx.wave_barrier()
            out[thread] = slots[thread ^ 1]

        return kernel

    needed = TARGETS[target].vendor == "nvidia"
    launch(build(needed), out := poisoned(128), block=128)
    np.testing.assert_array_equal(out, np.arange(128) ^ 1)
    if needed:
        assert fault_of(build(False), out, block=128).kind == "race"


def test_atomics_race_with_plain_accesses_but_not_with_each_other(target):
    def build(synchronize):
        @flyc.kernel
        def histogram(x: fx.Tensor, out: fx.Tensor):
            thread, bins = fx.thread_idx.x, shared(8)
            if thread < 8:
                bins[thread] = 0
            fx.barrier()
            fx.atomic_add(bins + x[thread] % 8, 1)
            fx.atomic_add(bins + x[thread + 256] % 8, 1)
            if synchronize:
                fx.barrier()
            if thread < 8:
                out[thread] = bins[thread]

        return histogram

    x, out = numbers(512), poisoned(8)
    launch(build(True), x, out, block=256)
    np.testing.assert_array_equal(out, np.bincount(x % 8))
    assert fault_of(build(False), x, out, block=256).kind == "race"


@pytest.mark.parametrize("limit", [7, 64])
def test_a_barrier_that_some_threads_skip(target, limit):
    @flyc.kernel
    def kernel(out: fx.Tensor):
        if (fx.thread_idx.x < limit) | (fx.block_idx.x != 2):
            fx.barrier()  # here
        out[fx.thread_idx.x] = 1

    fault = fault_of(kernel, poisoned(128), grid=4, block=128)
    assert (fault.kind, fault.location.line) == ("divergent barrier", marked_line("here"))
    assert (fault.block, fault.thread) == ((2, 0, 0), (limit, 0, 0))


def ping_pong(barriers_per_turn):
    """The second wave runs one barrier behind the first, and reads what the first wrote in the same turn."""

    @flyc.kernel
    def kernel(x: fx.Tensor, out: fx.Tensor):
        wave, lane, slots = fx.thread_idx.x // 64, fx.thread_idx.x % 64, shared(64)
        if wave == 1:
            fx.barrier()
        for turn in range(3):
            if wave == 0:
                slots[lane] = x[turn * 64 + lane]
            else:
                out[turn * 64 + lane] = slots[63 - lane]
            for _ in fx.range_constexpr(barriers_per_turn):
                fx.barrier()

    return kernel


@pytest.mark.parametrize("target", ["gfx942", "gfx1100", "sm_90"])
def test_waves_one_barrier_apart_may_end_first_on_amd(target):
    x, out = numbers(192), poisoned(192)
    if target == "sm_90":
        assert fault_of(ping_pong(2), x, out, block=128).kind == "divergent barrier"
        return
    launch(ping_pong(2), x, out, block=128)
    np.testing.assert_array_equal(out, x.reshape(3, 64)[:, ::-1].ravel())
    assert fault_of(ping_pong(1), x, out, block=128).kind == "race"


def copy_and_reverse(pending, synchronize):
    @flyc.kernel
    def kernel(x: fx.Tensor, out: fx.Tensor):
        thread, slots = fx.thread_idx.x, shared(128)
        for stage in fx.range_constexpr(2):
            instruction("cp_async.4", slots + 64 * stage + thread, fx.get_iter(x) + 64 * stage + thread)
            instruction("cp_async_commit")
        instruction("cp_async_wait", pending)
        if synchronize:
            fx.barrier()
        out[thread] = slots[63 - thread]

    return kernel


@on_hopper
def test_an_asynchronous_copy_needs_its_wait_and_then_a_barrier(target):
    x, out = numbers(128), poisoned(64)
    launch(copy_and_reverse(pending=1, synchronize=True), x, out, block=64)
    np.testing.assert_array_equal(out, x[63::-1])
    fault = fault_of(copy_and_reverse(pending=2, synchronize=True), x, out, block=64)
    assert (fault.kind, fault.thread, fault.address) == ("missing wait", (0, 0, 0), 252)
    assert fault_of(copy_and_reverse(pending=1, synchronize=False), x, out, block=64).kind == "race"


def test_spinning_on_a_flag_that_nobody_sets(target):
    @flyc.kernel
    def kernel(flag: fx.Tensor):
        if fx.thread_idx.x == 3:
            while fx.atomic_add(fx.get_iter(flag), 0) != 1:  # here
                pass
        fx.barrier()

    fault = fault_of(kernel, poisoned(1), block=128)
    assert (fault.kind, fault.location.line, fault.thread) == ("deadlock", marked_line("here"), (3, 0, 0))


def test_spinning_with_a_plain_load_which_the_compiler_may_hoist(target):
    @flyc.kernel
    def kernel(flag: fx.Tensor):
        if fx.thread_idx.x == 3:
            while flag[0] != 1:  # here
                pass
        if fx.thread_idx.x == 100:
            flag[0] = 1

    fault = fault_of(kernel, poisoned(1), block=128)
    assert (fault.kind, fault.location.line, fault.thread) == ("deadlock", marked_line("here"), (3, 0, 0))


def test_a_long_loop_whose_state_is_in_memory_is_no_deadlock(target):
    @flyc.kernel
    def kernel(x: fx.Tensor):
        while x[0] < 600:
            x[0] = x[0] + 1

    launch(kernel, x := poisoned(1), block=1)
    assert x[0] == 600


@on_hopper
def test_lanes_that_skip_a_shuffle_may_exit_but_not_wait(target):
    def build(synchronize):
        @flyc.kernel
        def kernel(out: fx.Tensor):
            if fx.thread_idx.x < 40:
                out[fx.thread_idx.x] = fx.shuffle_xor(fx.thread_idx.x, 1, 8)  # here
            if synchronize:
                fx.barrier()

        return kernel

    launch(build(False), out := poisoned(40), block=64)
    np.testing.assert_array_equal(out, np.arange(40) ^ 1)
    fault = fault_of(build(True), out, block=64)
    assert (fault.kind, fault.location.line, fault.thread) == ("divergent barrier", marked_line("here"), (40, 0, 0))


@on_hopper
def test_waves_that_wait_at_different_barriers(target):
    @flyc.kernel
    def kernel(out: fx.Tensor):
        if fx.thread_idx.x < 32:
            fx.barrier()  # first
        else:
            fx.cluster_arrive()
            fx.cluster_wait()  # second

    fault = fault_of(kernel, poisoned(1), grid=2, block=64, cluster=(2, 1, 1))
    assert (fault.kind, fault.location.line) == ("deadlock", marked_line("first"))
    assert f"64 in cluster_wait at test_sanitizer.py:{marked_line('second')}" in str(fault)


def exchange(start, middle, end):
    @flyc.kernel
    def kernel(out: fx.Tensor):
        thread, slots, rank = fx.thread_idx.x, shared(64), fx.cluster_rank()
        if start:
            fx.cluster_arrive(relaxed=True)
            fx.cluster_wait()
        fx.cluster_map(slots, rank ^ 1)[thread] = fx.block_idx.x
        fx.cluster_arrive(relaxed=not middle)
        fx.cluster_wait()
        out[fx.block_idx.x * 64 + thread] = slots[thread] * 10 + fx.cluster_map(slots, rank ^ 1)[thread]
        if end:
            fx.cluster_arrive()
            fx.cluster_wait()

    return kernel


@on_hopper
def test_another_blocks_memory_needs_three_cluster_barriers(target):
    out, geometry = poisoned(256), {"grid": 4, "block": 64, "cluster": (2, 1, 1)}
    launch(exchange(True, True, True), out, **geometry)
    np.testing.assert_array_equal(out, np.repeat([10, 1, 32, 23], 64))
    assert "may not have started" in str(fault_of(exchange(False, True, True), out, **geometry))
    assert "with no barrier between" in str(fault_of(exchange(True, False, True), out, **geometry))
    assert "may have exited" in str(fault_of(exchange(True, True, False), out, **geometry))


def test_a_failed_check(target):
    @flyc.kernel
    def kernel(x: fx.Tensor):
        fx.check(x[fx.thread_idx.x] > 0, 'the "index" must be positive')  # here

    x = numbers(64)
    launch(kernel, x, block=64)
    x[17] = 0
    fault = fault_of(kernel, x, block=64)
    assert (fault.kind, fault.location.line, fault.thread) == ("failed check", marked_line("here"), (17, 0, 0))
    assert 'the "index" must be positive' in str(fault)


def test_switching_the_sanitizer_off(target, monkeypatch):
    @flyc.kernel
    def kernel(out: fx.Tensor):
        out[fx.thread_idx.x] = shared(64, fx.Float32)[fx.thread_idx.x]

    out = np.zeros(64, np.float32)
    assert fault_of(kernel, out, block=64).kind == "undefined value"
    with simulator.session(sanitize=False):
        launch(kernel, out, block=64)
    assert np.isnan(out).all()
    monkeypatch.setenv("FLYDSL_SANITIZE", "0")
    launch(kernel, out, block=64)
    assert fault_of(kernel, out[:60], block=64).kind == "out of bounds"


def test_the_default_depends_on_who_wrote_the_kernel(monkeypatch):
    assert [simulator.sanitize_default(hand_written) for hand_written in (False, True)] == [False, True]
    monkeypatch.setenv("FLYDSL_SANITIZE", "1")
    assert simulator.sanitize_default(hand_written=False)
    monkeypatch.setenv("FLYDSL_SANITIZE", "maybe")
    with pytest.raises(ArgumentError, match="FLYDSL_SANITIZE: 'maybe'"):
        simulator.sanitize_default(hand_written=True)
