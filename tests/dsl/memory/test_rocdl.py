"""AMD's buffer tensors, LDS loads and hints."""

import mmap
import re

import numpy as np
import pytest

import flydsl.expr as fx
from flydsl import ArgumentError, KernelFault, TargetError
from flydsl.expr import buffer_ops, rocdl
from tests.support.one_kernel import compiled, random, run, traced

AMD = ["gfx942", "gfx950", "gfx1100", "gfx1201", "gfx1250"]
on_amd = pytest.mark.parametrize("target", AMD)
on_gfx950 = pytest.mark.parametrize("target", ["gfx950"])
L = fx.make_layout


def run_and_compile(body, target, *arrays, **options):
    """Runs it, and gives its machine code: the simulator alone would not show that LLVM accepts it."""
    run(body, *arrays, **options)
    return compiled(body, target, *(array.dtype for array in arrays), block=options.get("block", 1)).assembly


@on_amd
@pytest.mark.parametrize("static", [True, False])
@pytest.mark.emulated
def test_indexing_past_the_limit_loads_zero_and_stores_nothing(target, static):
    x, padded = random(16, "float16"), np.full(32, -7, np.float16)

    def body(x, out):
        source, dest = (rocdl.make_buffer_tensor(t, max_size=False) for t in (x, out))
        dest[fx.thread_idx.x] = source[fx.thread_idx.x - 2] + 1.0

    assert "buffer_store" in run_and_compile(body, target, x[:10], padded[:20], block=32, static=static)
    np.testing.assert_array_equal(padded, [1, 1, *(x[:10] + 1), *[1] * 8, *[-7] * 12])


@on_amd
@pytest.mark.emulated
def test_copy_atoms_of_every_width(target):
    x, out = random(16 * 8, "int8"), np.full(5 * 16 * 8, -7, np.int8)
    operations = [getattr(rocdl, f"BufferCopy{bits}b") for bits in (8, 16, 32, 64, 128)]

    def body(x, out):
        source = rocdl.make_buffer_tensor(x, num_records_bytes=72)  # ends in the middle of a 128-bit access
        dest, t = rocdl.make_buffer_ptr(out.iter), fx.thread_idx.x
        for k, operation in enumerate(operations):
            atom, registers = fx.make_copy_atom(operation(cache_modifier=2), fx.Int8), fx.make_rmem_tensor(16, fx.Int8)
            registers.fill(1)
            fx.copy(atom, fx.logical_divide(source, 16)[None, t], registers, pred=t != 2)
            fx.copy(atom, registers, (dest + 16 * t).view(L(16, 1)), pred=t != 1, soffset=128 * k)

    assembly = run_and_compile(body, target, x, out, block=8)
    np.testing.assert_array_equal(out, np.tile([*x[:16], *[-7] * 16, *[1] * 16, *x[48:72], *[0] * 56], 5))
    assert re.search(r"buffer_load_(dwordx4|b128) .*(nt|slc|_NT)", assembly)


@on_amd
@pytest.mark.emulated
def test_whole_tensors_strided_leaves_and_carried_pointers(target):
    x, out = random(48, "float64"), np.full(12, -7, np.float64)

    def body(x, out):
        source, dest = rocdl.make_buffer_tensor(x), rocdl.make_buffer_tensor(out)
        dest[:6].store(source[3:9].load())
        atom = fx.atom_set_value(fx.make_copy_atom(rocdl.BufferCopy(128), 64), "soffset", 1).set_value({"soffset": 2})
        registers, walker = fx.make_rmem_tensor(2, fx.Float64), source.iter
        for k in range(3):
            fx.copy_atom_call(atom, walker.view(L(2, 5)), registers)
            (dest.iter + 6 + 2 * k).store(registers.load())
            walker = walker + 10

    run_and_compile(body, target, x, out)
    np.testing.assert_array_equal(out, [*x[3:9], *x[2:28:5]])


@on_amd
@pytest.mark.parametrize(
    ("name", "dtype", "reference"),
    [
        ("Add", "float32", np.add),
        ("Add", "float64", np.add),
        ("Add", "int32", np.add),
        ("Max", "int64", np.maximum),
        ("Max", "float32", np.maximum),
        ("Min", "uint32", np.minimum),
        ("PkAdd", "float16", np.add),
        ("PkAdd", "bfloat16", np.add),
    ],
)
@pytest.mark.emulated
def test_buffer_atomics(target, name, dtype, reference):
    cells, values = random(16, dtype), random(16, dtype, seed=1)
    wanted = np.concatenate([cells[:2], reference(cells, values)[2:12], cells[12:]])

    def body(cells, values):
        atom, t = fx.make_copy_atom(getattr(rocdl, f"BufferAtomic{name}")(cells.dtype), cells.dtype), fx.thread_idx.x
        dest, registers = rocdl.make_buffer_tensor(cells, max_size=False), fx.make_rmem_tensor(2, cells.dtype)
        registers.store(fx.logical_divide(values, 2)[None, t].load())
        fx.copy(atom, registers, fx.logical_divide(dest, 2)[None, t], pred=t > 0)

    assert "atomic" in run_and_compile(body, target, cells[:12], values, block=8, static=False)
    assert cells.tobytes() == wanted.tobytes()


@on_amd
@pytest.mark.emulated
def test_a_ragged_tile_goes_through_swizzled_shared_memory(target):
    x, padded = random((50, 32), "float16"), np.full((64, 32), -7, np.float16)

    def body(x, out):
        swizzled = fx.make_composed_layout(fx.static(fx.SwizzleType.get(2, 3, 3)), L((64, 32), (32, 1)))
        shared = fx.SharedAllocator().allocate(fx.Array[fx.Float16, 64 * 32]).peek().view(swizzled)
        source, dest = (fx.local_tile(rocdl.make_buffer_tensor(t, max_size=False), (64, 32), 0) for t in (x, out))
        outer, inner = (fx.make_copy_atom(op, fx.Float16) for op in (rocdl.BufferCopy128b(), fx.UniversalCopy128b()))
        writer = fx.make_tiled_copy_tv(outer, L((16, 4), (4, 1)), L((1, 8))).get_slice(fx.thread_idx.x)
        reader = fx.make_tiled_copy_tv(outer, L((64, 1)), L((1, 16))).get_slice(fx.thread_idx.x)
        registers = fx.make_fragment_like(writer.partition_S(source))
        fx.copy(outer, writer.partition_S(source), registers)
        fx.copy(inner, registers, writer.partition_D(shared))
        fx.barrier()
        fx.copy(inner, reader.partition_S(shared), registers)
        fx.copy(outer, registers, reader.partition_D(dest))

    run(body, x, padded[:60], block=64, static=False)
    np.testing.assert_array_equal(padded, np.vstack([x, np.zeros((10, 32)), np.full((4, 32), -7)]))
    assembly = compiled(body, target, "float16", "float16", shape=(64, 32)).assembly
    accesses = re.findall(r"^\s+((?:ds|buffer)_(?:load|store|read|write)\w+)", assembly, re.MULTILINE)
    assert len(accesses) == 16 and all(access.endswith(("b128", "dwordx4")) for access in accesses)


@on_amd
def test_the_older_descriptor_functions(target):
    x, out = random(32, "float32"), np.full(48, -7, np.float32)

    def body(x, out):
        source, t = buffer_ops.create_buffer_resource(x, max_size=False), fx.thread_idx.x
        dest = buffer_ops.BufferResourceDescriptor.from_memref(out, num_records_bytes=176).rsrc
        buffer_ops.buffer_store(buffer_ops.buffer_load(source, 4 * t, mask=t != 1), dest, 4 * t, mask=t != 2)
        whole = rocdl.get_buffer_rsrc(rocdl.make_buffer_ptr(x.iter) + 5)
        one = buffer_ops.buffer_load(whole, t, vec_width=1, dtype=fx.T.f32, soffset_bytes=8)
        buffer_ops.buffer_store(one, dest, 4 * (36 + t), offset_is_bytes=True)

    run_and_compile(body, target, x, out, block=9)
    np.testing.assert_array_equal(out, [*x[:4], *[0] * 4, *[-7] * 4, *x[12:], *[0] * 4, *x[2:10], *[-7] * 4])


@on_amd
@pytest.mark.emulated
def test_scalar_loads_and_readfirstlane(target):
    x, out = random(16, "int32"), np.full(64 * 4, -7, np.int64)

    def body(x, out):
        pointer, t = rocdl.make_buffer_ptr(x.iter, 40), fx.thread_idx.x
        out[t] = rocdl.s_buffer_load(pointer, fx.block_idx.x + 4, count=4)[3]
        out[64 + t] = rocdl.s_buffer_load(pointer, 8, count=4).reduce("add")
        out[128 + t] = rocdl.readfirstlane(fx.T.i32, t)
        if t % 32 > 4:
            out[192 + t] = rocdl.readfirstlane(fx.Float64, fx.Float64(t % 32) * 3.0)

    assert "readfirstlane" in run_and_compile(body, target, x, out, block=64)
    t, wave = np.arange(64), 64 if target.startswith("gfx9") else 32
    wanted = [[x[7]] * 64, [x[8] + x[9]] * 64, t // wave * wave, np.where(t % 32 > 4, 15, -7)]
    np.testing.assert_array_equal(out.reshape(4, 64), wanted)


@pytest.fixture
def five_gib(monkeypatch):
    """Untouched pages take no memory."""
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    try:
        pages = mmap.mmap(
            -1, 5 * 2**30, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0)
        )
    except OSError:
        pytest.skip("needs 5 GiB of address space")
    return np.frombuffer(pages, np.int8).reshape(5, 2**30)


@pytest.mark.filterwarnings("ignore:.*slow at this size")
@pytest.mark.parametrize("static", [True, False])
@on_gfx950
def test_a_buffer_beyond_4_gib_does_not_wrap(target, five_gib, static):
    five_gib[:, 7], out = [10, 11, 12, 13, 14], np.full(6, -7, np.int8)

    def body(x, out):
        out[fx.thread_idx.x] = rocdl.make_buffer_tensor(x, max_size=False)[fx.thread_idx.x, 7]

    run(body, five_gib, out, block=6, static=static)
    assert out.tolist() == [10, 11, 12, 13, 14, 0]


@on_gfx950
def test_an_offset_that_would_wrap_is_a_fault(target, monkeypatch):
    def body(x):
        x[0] = rocdl.make_buffer_ptr(x.iter, 16)[2**30 + fx.thread_idx.x]

    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    with pytest.raises(KernelFault, match="beyond 4 GiB"):
        run(body, np.zeros(4, np.float32))


def through_lds(operation, wait):
    def body(x, out):
        count, t = operation.bit_size // 32, fx.thread_idx.x
        slot, source = 4 if count > 1 else 1, x if "Global" in str(operation) else rocdl.make_buffer_tensor(x)
        shared = fx.SharedAllocator().allocate(fx.Array[fx.Int32, 128 * slot]).peek()
        mine = (source.iter + (127 - t) * count).view(L(count, 1))
        fx.copy(fx.make_copy_atom(operation, fx.Int32), mine, (shared.ptr + t * slot).view(L(count, 1)), pred=t != 64)
        if fx.const_expr(wait is not None):
            rocdl.asyncmark()
            rocdl.wait_asyncmark(wait)
        fx.barrier()
        if t != 64:
            out[t] = shared[t * slot + count - 1]

    return body


@pytest.mark.parametrize(
    ("target", "operation", "wait"),
    [("gfx942", rocdl.BufferCopyLDS32b(), None), ("gfx950", rocdl.BufferCopyLDS128b(), None)]
    + [
        ("gfx950", getattr(rocdl.cdna4, f"{kind}LoadAsyncLDS{bits}b")(), 0)
        for kind in ("Buffer", "Global")
        for bits in (32, 96, 128)
    ],
    ids=str,
)
@pytest.mark.emulated
def test_loads_into_lds(target, operation, wait):
    count = operation.bit_size // 32
    x, out = random(128 * count, "int32"), np.full(128, -7, np.int32)
    assert re.search(r"_load_.*lds", run_and_compile(through_lds(operation, wait), target, x, out, block=128))
    np.testing.assert_array_equal(out, np.where(np.arange(128) == 64, -7, x[count - 1 :: count][::-1]))


@on_gfx950
def test_too_short_a_wait_for_an_asynchronous_load_is_a_fault(target, monkeypatch):
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    with pytest.raises(KernelFault, match="wait"):
        body = through_lds(rocdl.cdna4.GlobalLoadAsyncLDS(32), 1)
        run(body, np.zeros(128, np.int32), np.zeros(128, np.int32), block=128)


@on_gfx950
def test_a_counted_wait_covers_all_but_the_newest_loads(target, monkeypatch):
    def reading(row):
        def body(x, out):
            t, atom = fx.thread_idx.x, fx.make_copy_atom(rocdl.cdna4.GlobalLoadAsyncLDS32b(), fx.Int32)
            shared = fx.SharedAllocator().allocate(fx.Array[fx.Int32, 192]).peek()
            for start in fx.range_constexpr(0, 192, 64):
                fx.copy(atom, (x.iter + start + t).view(L(1, 1)), (shared.ptr + start + t).view(L(1, 1)))
            rocdl.s_waitcnt(vmcnt=1)
            out[t] = shared[64 * row + t]

        run(body, np.arange(192, dtype=np.int32), out := np.zeros(64, np.int32), block=64)
        return out

    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    np.testing.assert_array_equal(reading(1), np.arange(64, 128))
    with pytest.raises(KernelFault, match="missing wait"):
        reading(2)


@on_gfx950
@pytest.mark.parametrize(("dtype", "operation"), [("int16", "LDSReadTrans16_64b"), ("int8", "LDSReadTrans8_64b")])
def test_a_transposing_read_gives_each_lane_a_column(target, dtype, operation):
    rows = 8 // np.dtype(dtype).itemsize
    x, out = random(rows * 64, dtype), np.full(64 * rows, -7, dtype)

    def body(x, out):
        t, layout = fx.thread_idx.x, L((64, rows), (1, 64))
        shared = fx.SharedAllocator().allocate(fx.Array[x.dtype, 64 * rows]).peek().view(layout)
        shared[t, None] = x.iter.view(layout)[t, None]
        fx.barrier()
        atom = fx.make_copy_atom(getattr(rocdl.cdna4, operation)(), x.dtype)
        source = fx.make_tiled_copy(atom, L((64, rows)), (64, rows)).get_slice(t).partition_S(shared)
        registers = fx.make_fragment_like(source)
        fx.copy(atom, source, registers)
        fx.logical_divide(out, rows)[None, t] = registers

    assert "ds_read_b64_tr" in run_and_compile(body, target, x, out, block=64)
    np.testing.assert_array_equal(out.reshape(64, rows), x.reshape(rows, 64).T)


@pytest.mark.parametrize("target", [*AMD, "sm_90"])
def test_hints_leave_results_alone(target):
    x, out = random(4, "int32"), np.full(4, -7, np.int32)

    def body(x, out):
        out[fx.thread_idx.x] = x[fx.thread_idx.x]
        for hint in (rocdl.sched_mfma, rocdl.sched_vmem, rocdl.sched_dsrd, rocdl.sched_dswr):
            hint(2)
        rocdl.sched_group_barrier(0x2, 1, 0)
        rocdl.sched_barrier(0)

    assembly = run_and_compile(body, target, x, out, block=4)
    np.testing.assert_array_equal(out, x)
    masks = [int(mask, 16) for mask in re.findall(r"sched_\w*barrier mask\((\w+)\)", assembly)]
    assert sorted(masks) == ([0, 0x2, 0x8, 0x20, 0x100, 0x200] if target in AMD else [])


@on_amd
def test_wait_counts_are_encoded_for_each_chip(target):
    def body(x):
        x[0] = 1
        rocdl.s_waitcnt(vmcnt=19, lgkmcnt=3)

    x = np.zeros(1, np.int32)
    wanted = "s_wait_loadcnt_dscnt 0x1303" if target.startswith("gfx12") else "s_waitcnt vmcnt(19) lgkmcnt(3)"
    assert wanted in run_and_compile(body, target, x)
    assert x[0] == 1


@on_gfx950
def test_a_load_into_lds_cannot_scatter(target, monkeypatch):
    def body(x):
        atom, shared = fx.make_copy_atom(rocdl.BufferCopyLDS32b(), 32), fx.get_dyn_shared(fx.Int32)
        fx.copy(atom, rocdl.make_buffer_tensor(x)[:1], (shared + 2 * fx.thread_idx.x).view(L(1, 1)))

    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    with pytest.raises(KernelFault, match="not at its own"):
        run(body, np.zeros(1, np.int32), block=64, smem=512)


def copy_with(operation, x):
    fx.copy(fx.make_copy_atom(operation, fx.Float32), x[:4], fx.make_rmem_tensor(4, fx.Float32))


@pytest.mark.parametrize(
    ("name", "mistake", "error", "message"),
    [
        ("gfx942", lambda x: copy_with(rocdl.BufferCopy128b(), x), ArgumentError, "BufferCopy128b.*make_buffer_tensor"),
        ("gfx942", lambda x: copy_with(rocdl.BufferCopyLDS(128), x), TargetError, "BufferCopyLDS128b .*gfx950"),
        ("gfx950", lambda x: copy_with(rocdl.BufferCopyLDS(128), x), ArgumentError, "needs shared memory"),
        ("gfx942", lambda x: rocdl.BufferCopyLDS64b(), ArgumentError, "no chip"),
        ("gfx942", lambda x: rocdl.BufferAtomic(fx.AtomicOp.Or, fx.Float32), ArgumentError, "needs integers"),
        ("gfx942", lambda x: rocdl.make_buffer_ptr(fx.get_dyn_shared()), ArgumentError, "plain global memory"),
        ("gfx942", lambda x: fx.atomic_add(rocdl.make_buffer_ptr(x.iter), 1.0), ArgumentError, "no plain address"),
        ("gfx942", lambda x: rocdl.s_waitcnt(lgkmcnt=16), ArgumentError, "lgkmcnt: 16"),
        ("sm_90", lambda x: rocdl.make_buffer_tensor(x), TargetError, "sm_90 has no buffer descriptors"),
    ],
)
def test_mistakes_raise_at_the_users_line(name, mistake, error, message):
    def body(x):
        mistake(x)

    with pytest.raises(error, match=rf"test_rocdl.py:\d+: .*{message}"):
        traced(body, name, "float32")
