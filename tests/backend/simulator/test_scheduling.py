"""Lanes that diverge, waves that wait for waves, and blocks that wait for blocks."""

import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.backend import simulator
from flydsl.errors import ArgumentError, KernelFault
from tests.support.raw_kernels import instruction, launch, shared

ACQUIRE, RELEASE = fx.AtomicOrdering.Acquire, fx.AtomicOrdering.Release


def collatz(n):
    steps, peak = 0, n
    while n != 1:
        if n % 2:
            n = 3 * n + 1
            for _ in range(n % 3 + steps % 2):
                peak += 1
        else:
            n //= 2
        steps += 1
    return steps * 1000 + peak


def test_every_lane_follows_its_own_path(target):
    traced = flyc.jit(collatz)

    @flyc.kernel
    def kernel(x: fx.Tensor, out: fx.Tensor):
        index = fx.block_idx.x * 50 + fx.thread_idx.x
        out[index] = traced(x[index])

    x, out = np.random.default_rng(0).integers(1, 60, 150).astype(np.int32), np.full(150, -1, np.int32)
    launch(kernel, x, out, grid=3, block=50)
    np.testing.assert_array_equal(out, [collatz(n) for n in x.tolist()])


def test_more_blocks_than_one_batch_holds(target):
    @flyc.kernel
    def kernel(out: fx.Tensor):
        slots, thread = shared(256), fx.thread_idx.x
        slots[thread] = fx.block_idx.x * 256 + thread
        for _ in range(fx.block_idx.x % 3):
            fx.barrier()
            value = slots[(thread + 1) % 256]
            fx.barrier()
            slots[thread] = value
        out[fx.block_idx.x, thread] = slots[thread]

    launch(kernel, out := np.full((300, 256), -1, np.int32), grid=300, block=256)
    blocks = np.arange(300)[:, None]
    np.testing.assert_array_equal(out, blocks * 256 + (np.arange(256) + blocks % 3) % 256)


@pytest.mark.parametrize("sanitize", [False, True])
def test_waves_meet_at_barriers_in_separate_branches(target, sanitize):
    @flyc.kernel
    def kernel(x: fx.Tensor, out: fx.Tensor):
        thread, slots = fx.thread_idx.x, shared(64)
        if thread < 64:
            total = fx.Int32(0)
            for _ in range(5):
                fx.barrier()
                total += slots[63 - thread]
                fx.barrier()
            out[thread] = total
        if thread >= 64:
            for turn in range(5):
                slots[thread - 64] = x[turn, thread - 64]
                fx.barrier()
                fx.barrier()

    x, out = np.random.default_rng(1).integers(0, 99, (5, 64)).astype(np.int32), np.full(64, -1, np.int32)
    with simulator.session(sanitize=sanitize):
        launch(kernel, x, out, block=128)
    np.testing.assert_array_equal(out, x.sum(axis=0)[::-1])


def test_a_wave_hands_over_through_a_flag_in_shared_memory(target):
    @flyc.kernel
    def kernel(out: fx.Tensor):
        slots = shared(2)
        if fx.thread_idx.x == 0:
            slots[0] = 0
        fx.barrier()
        if fx.thread_idx.x < 64:
            while fx.generic_load(slots, memory_order=ACQUIRE) == 0:
                pass
            out[fx.thread_idx.x] = slots[1]
        if fx.thread_idx.x == 64:
            slots[1] = 42
            fx.generic_store(slots, fx.Int32(1), memory_order=RELEASE)

    launch(kernel, out := np.zeros(64, np.int32), block=128)
    assert (out == 42).all()


def chained_sum(position):
    """Each block waits for the running total of the block before it. state[0] hands out tickets."""

    @flyc.kernel
    def kernel(x: fx.Tensor, state: fx.Tensor):
        totals, slot = fx.get_iter(state) + 1, shared(1)
        if fx.thread_idx.x == 0:
            place, before = position(fx.get_iter(state)), fx.Int32(0)
            while (place > 0) & (before == 0):
                before = fx.generic_load(totals + place - 1, memory_order=ACQUIRE)
            fx.generic_store(totals + place, before + x[place], memory_order=RELEASE)
            slot[0] = before
        fx.barrier()
        fx.check(slot[0] >= 0, "every thread sees the total")

    return kernel


def run_chain(position, blocks=40, **options):
    x, state = np.random.default_rng(2).integers(1, 99, blocks).astype(np.int32), np.zeros(blocks + 1, np.int32)
    with simulator.session(**options):
        launch(chained_sum(position), x, state, grid=blocks, block=1024)
    np.testing.assert_array_equal(state[1:], x.cumsum())


@pytest.mark.parametrize("seed", [None, 0, 1])
def test_tickets_make_a_chain_safe_in_any_order(target, seed):
    run_chain(lambda counter: fx.atomic_add(counter, 1), seed=seed, resident_blocks=3)


def test_a_block_can_wait_for_one_that_starts_later(target):
    run_chain(lambda _: 39 - fx.block_idx.x)


def test_a_chain_by_block_index_deadlocks_when_shuffled_blocks_cannot_all_be_resident(target):
    run_chain(lambda _: fx.block_idx.x, resident_blocks=3)
    with pytest.raises(KernelFault, match=r"deadlock: .* more blocks cannot start"):
        run_chain(lambda _: fx.block_idx.x, seed=0, resident_blocks=3)


def test_a_seed_gives_a_repeatable_order(target):
    @flyc.kernel
    def kernel(counter: fx.Tensor, order: fx.Tensor):
        order[fx.atomic_add(fx.get_iter(counter), 1)] = fx.block_idx.x

    def order_with(seed):
        with simulator.session(seed=seed):
            launch(kernel, np.zeros(1, np.int32), order := np.full(30, -1, np.int32), grid=30, block=1)
        return order.tolist()

    assert sorted(order_with(1)) == order_with(None) == list(range(30))
    assert order_with(1) == order_with(1) != order_with(2)


@pytest.mark.parametrize("spread", [1, 3, 500])
def test_atomics_act_as_if_one_at_a_time(target, spread):
    @flyc.kernel
    def kernel(cells: fx.Tensor, work: fx.Tensor):
        index = fx.block_idx.x * 100 + fx.thread_idx.x
        cell = fx.get_iter(cells) + work[0, index]
        work[2, index] = fx.atomic_add(cell, work[1, index])
        work[3, index] = fx.atomic_xchg(cell + 500, work[1, index])

    random = np.random.default_rng(3)
    places = random.integers(0, spread, 1000) * random.integers(0, 2, 1000)
    work = np.array([places, *random.integers(1, 99, (3, 1000))], np.int32)
    cells, expected, found = np.zeros(1000, np.int32), [0] * 1000, []
    for place, value in work[:2].T.tolist():
        found.append((expected[place], expected[place + 500]))
        expected[place], expected[place + 500] = expected[place] + value, value
    launch(kernel, cells, work, grid=10, block=100)
    np.testing.assert_array_equal(cells, expected)
    np.testing.assert_array_equal(work[2:].T, found)


def test_a_lock_inside_one_wave_is_taken_by_each_lane_in_turn(target):
    @flyc.kernel
    def kernel(state: fx.Tensor):
        lock, done = fx.get_iter(state), fx.Boolean(False)
        while not done:
            _, done = fx.atomic_cas(lock, 0, 1)
            if done:
                state[1] = state[1] + 1
                fx.atomic_xchg(lock, 0)

    launch(kernel, state := np.zeros(2, np.int32), grid=2, block=40)
    assert state.tolist() == [0, 80]


def pipeline(release_count):
    """One warp fills a ring of two stages, and two warps drain it."""

    @flyc.kernel
    def kernel(x: fx.Tensor, out: fx.Tensor):
        thread, ring = fx.thread_idx.x, shared(72)
        full, empty = ring + 64, ring + 68
        if thread < 2:
            instruction("mbarrier_init", full + 2 * thread, 32)
            instruction("mbarrier_init", empty + 2 * thread, release_count)
        fx.barrier()
        if thread < 32:
            for turn in range(7):
                stage = turn % 2
                instruction("mbarrier_wait", empty + 2 * stage, (turn // 2 + 1) % 2)
                ring[32 * stage + thread] = x[fx.block_idx.x, turn, thread]
                instruction("mbarrier_arrive", full + 2 * stage)
        else:
            total = fx.Int32(0)
            for turn in range(7):
                stage = turn % 2
                instruction("mbarrier_wait", full + 2 * stage, turn // 2 % 2)
                total += ring[32 * stage + 31 - thread % 32]
                if thread < 32 + release_count:
                    instruction("mbarrier_arrive", empty + 2 * stage)
            out[fx.block_idx.x, thread - 32] = total

    return kernel


@pytest.mark.parametrize("target", ["sm_90"])
def test_producer_and_consumer_warps(target):
    x, out = np.random.default_rng(4).integers(0, 99, (3, 7, 32)).astype(np.int32), np.full((3, 64), -1, np.int32)
    launch(pipeline(64), x, out, grid=3, block=96)
    np.testing.assert_array_equal(out, np.tile(x.sum(axis=1)[:, ::-1], 2))
    with pytest.raises(KernelFault, match="race: this overwrites"):
        launch(pipeline(32), x, out, grid=3, block=96)


@pytest.mark.parametrize("target", ["sm_80"])
def test_a_named_barrier_orders_only_its_own_warps(target):
    def build(distance):
        @flyc.kernel
        def kernel(out: fx.Tensor):
            thread, slots = fx.thread_idx.x, shared(128)
            slots[thread] = thread
            instruction("named_barrier", 1 + thread // 64, 64)
            out[thread] = slots[thread ^ distance]

        return kernel

    launch(build(32), out := np.zeros(128, np.int32), block=128)
    np.testing.assert_array_equal(out, np.arange(128) ^ 32)
    with pytest.raises(KernelFault, match="race"):
        launch(build(64), out, block=128)


@pytest.mark.parametrize("options", [{"seed": -1}, {"seed": "a"}, {"resident_blocks": 0}])
def test_bad_options_are_named(options):
    with pytest.raises(ArgumentError, match=f"{next(iter(options))}: "), simulator.session(**options):
        pass
