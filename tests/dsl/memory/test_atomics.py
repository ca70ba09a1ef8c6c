"""Atomics, fences and ordered accesses: their results, and that every target can compile them."""

import re

import numpy as np
import pytest

import flydsl.expr as fx
from flydsl import ArgumentError
from tests.support.one_kernel import compiled, random, run, traced
from tests.support.targets import ISAS

Order = fx.AtomicOrdering
REFERENCES = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "xchg": lambda old, new: new,
}
FLOAT_OPERATIONS = ("add", "sub", "min", "max", "xchg")


def operations_on(dtype):
    return FLOAT_OPERATIONS if "float" in dtype else tuple(REFERENCES)


def signed_values(shape, dtype, seed):
    values = random(shape, dtype, seed)
    return values if "float" in dtype else (values.astype(np.int64) - 50).astype(dtype)


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32", "int64", "float16", "bfloat16", "float32", "float64"])
@pytest.mark.emulated
def test_each_operation_updates_and_returns_the_old_value(target, dtype):
    names = operations_on(dtype)
    cells, values = signed_values((len(names), 16), dtype, 0), signed_values(16, dtype, 1)
    before, olds = cells.copy(), np.ones_like(cells)

    def body(cells, values, olds):
        t = fx.thread_idx.x
        for row, name in enumerate(names):
            olds[row, t] = getattr(fx, f"atomic_{name}")(cells[row, None].iter + t, values[t])

    run(body, cells, values, olds, block=16, static=False)
    assert olds.tobytes() == before.tobytes()
    assert (
        cells.tobytes()
        == np.stack([REFERENCES[n](row, values) for n, row in zip(names, before, strict=True)]).tobytes()
    )


@pytest.mark.emulated
def test_contended_updates_in_global_and_shared_memory(target):
    counters, tickets = np.zeros(2, np.int32), np.full(3 * 128, -7, np.int32)

    def body(counters, tickets):
        t, local = fx.thread_idx.x, fx.SharedAllocator().allocate(fx.Array[fx.Float32, 1]).peek()
        if t == 0:
            local[0] = 0
        fx.barrier()
        fx.atomic_add(local.ptr, 0.5, syncscope=fx.rocdl.SyncScope.Workgroup)
        tickets[fx.block_idx.x * 128 + t] = fx.atomic_add(counters.iter, 1, ordering=Order.AcqRel)
        fx.barrier()
        if t == 0:
            fx.atomic_add(counters.iter + 1, local[0].to(fx.Int32), syncscope=fx.rocdl.enum.SyncScope.Agent)

    run(body, counters, tickets, block=128, grid=3)
    assert counters.tolist() == [384, 192]
    assert sorted(tickets) == list(range(384))


@pytest.mark.parametrize("is_positive", [None, True, False])
@pytest.mark.emulated
def test_float_extremes(target, is_positive):
    cells, values = random((2, 32), "float32"), random(32, "float32", seed=1)
    values = {None: values, True: abs(values), False: -abs(values)}[is_positive]
    if is_positive is None:
        values[3] = np.nan
    wanted = [np.fmin(cells[0], values), np.fmax(cells[1], values)]

    def body(cells, values):
        t = fx.thread_idx.x
        fx.atomic_fmin(cells.iter + t, values[t], is_positive=is_positive)
        fx.atomic_fmax(cells.iter + 32 + t, values[t], is_positive=is_positive)

    run(body, cells, values, block=32)
    np.testing.assert_array_equal(cells, wanted)


@pytest.mark.parametrize("dtype", ["int32", "float64"])
@pytest.mark.emulated
def test_compare_and_swap_has_one_winner(target, dtype):
    cell, won, seen = np.array([100], dtype), np.zeros(64, bool), np.zeros(64, dtype)

    def body(cell, won, seen):
        t = fx.thread_idx.x
        seen[t], won[t] = fx.atomic_cas(cell.iter, 100, t.to(cell.dtype), success_ordering=Order.AcqRel)

    run(body, cell, won, seen, block=64)
    assert np.flatnonzero(won).tolist() == cell.tolist()
    np.testing.assert_array_equal(seen, np.where(won, 100, cell[0]))


def test_a_flag_publishes_data_to_another_wave(target):
    flag, data, out = np.zeros(1, np.int32), np.zeros(4, np.float32), np.full(4, -7, np.float32)

    def body(flag, data, out):
        if fx.thread_idx.x == 0:
            fx.generic_store(data.iter, fx.Float32x4([1, 2, 3, 4]), nontemporal=True)
            fx.memory_fence(syncscope=fx.SyncScope.System)
            fx.generic_store(flag.iter, 1, memory_order=Order.Release, syncscope="agent")
        if fx.thread_idx.x == 64:
            while fx.generic_load(flag.iter, memory_order=Order.Acquire, syncscope="agent") == 0:
                pass
            out.store(fx.generic_load(data.iter, count=4, volatile=True))

    run(body, flag, data, out, block=128)
    assert out.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("Add", np.add),
        ("Max", np.maximum),
        ("Min", np.minimum),
        ("And", np.bitwise_and),
        ("Or", np.bitwise_or),
        ("Inc", lambda old, limit: np.where(old >= limit, 0, old + 1)),
        ("Dec", lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1)),
    ],
)
def test_atomic_copy_atoms(target, name, reference):
    cells, values = random((8, 3), "int32"), random((8, 3), "int32", seed=1)
    wanted = np.vstack([reference(cells, values)[:7], cells[7]])
    operation = getattr(fx, f"UniversalAtomic{name}")(fx.Int32)
    assert operation == fx.UniversalAtomic(fx.AtomicOp[name], fx.T.i32)

    def body(cells, values):
        t, registers = fx.thread_idx.x, fx.make_rmem_tensor(3, fx.Int32)
        registers.store(values[t, None].load())
        fx.copy(fx.make_copy_atom(operation, fx.Int32), registers, cells[t, None], pred=t < 7)

    run(body, cells, values, block=8)
    np.testing.assert_array_equal(cells, wanted)


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32", "float64"])
@pytest.mark.parametrize("name", ISAS)
def test_an_addition_is_one_instruction_where_the_chip_has_one(name, dtype):
    def body(x):
        fx.atomic_add(x.iter + fx.thread_idx.x, 3)

    found = re.findall(r"\b(?:global_atomic_|atom\.|red\.)\S*", compiled(body, name, dtype).assembly)
    is_missing = dtype == "float64" and name in ("gfx1100", "gfx1201")
    assert len(found) == 1
    assert ("cmpswap" if is_missing else "add") in found[0]


@pytest.mark.parametrize("name", ISAS)
def test_every_scope_ordering_and_type_compiles(name):
    scopes = [value for key, value in vars(fx.rocdl.SyncScope).items() if key[0] != "_"] + ["", "singlethread"]

    def body(x):
        shared = fx.SharedAllocator().allocate(16).peek().ptr
        for scope in scopes:
            fx.memory_fence(syncscope=scope, ordering=Order.Acquire)
            fx.memory_fence(syncscope=scope)
            fx.atomic_cas(x.iter, 1, 2, syncscope=scope, failure_ordering=Order.SeqCst, weak=True)
            for order in (Order.Unordered, Order.SeqCst):
                value = fx.generic_load(x.iter, memory_order=order, syncscope=scope)
                fx.generic_store(x.iter + 1, value, memory_order=order, syncscope=scope)
        for dtype in (fx.Int16, fx.Uint64, fx.BFloat16, fx.Float16, fx.Float64):
            for base in (x.iter, shared):
                for operation in FLOAT_OPERATIONS:
                    getattr(fx, f"atomic_{operation}")(fx.recast_iter(dtype, base), 1, ordering=Order.SeqCst)
                fx.atomic_add(fx.recast_iter(dtype, base), fx.full(2, 1, dtype))

    assert re.search("atom", compiled(body, name, "int32").assembly)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda p: fx.atomic_add(p, fx.thread_idx.x), "value: it is Int32, but ptr points to Float32"),
        (lambda p: fx.atomic_add(fx.recast_iter(fx.Int32, p), 1.5), "value: it is Float32"),
        (lambda p: fx.atomic_and(p, 1.0), "needs integers"),
        (lambda p: fx.atomic_add(p, 1.0, syncscope="galaxy"), "syncscope: 'galaxy'"),
        (lambda p: fx.atomic_add(p, 1.0, ordering=Order.NotAtomic), "ordering: NotAtomic"),
        (lambda p: fx.atomic_add(fx.make_rmem_tensor(1, fx.Float32).iter, 1.0), "not registers"),
        (lambda p: fx.memory_fence(ordering=Order.Monotonic), "ordering: Monotonic"),
        (lambda p: fx.generic_load(p, memory_order=Order.Release), "memory_order: Release"),
        (lambda p: fx.generic_load(p, count=4, memory_order=Order.Acquire), "only a scalar"),
    ],
)
def test_mistakes_raise_at_the_users_line(mistake, message):
    def body(x):
        mistake(x.iter)

    with pytest.raises(ArgumentError, match=rf"test_atomics.py:\d+: .*{message}"):
        traced(body, "gfx942", "float32")
