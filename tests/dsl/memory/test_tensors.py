"""Tensors, views, pointers and coordinate tensors, against NumPy."""

import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl import ArgumentError
from flydsl.errors import BoundsError
from tests.support.one_kernel import random, run, traced

both_layouts = pytest.mark.parametrize("static", [True, False], ids=["static", "run-time"])


@both_layouts
def test_indexing_slicing_and_linear_coordinates(target, static):
    x, out = random((6, 9), "float32")[:, :5], np.full((4, 30), -7, np.float32)

    def body(x, out):
        t = fx.thread_idx.x
        i, j = t % 6, t // 6
        out[0, t] = x[i, j]
        out[1, t] = x[t]
        out[2, None][t] = fx.Tensor(x)[None, j][i]
        fx.memref_store(fx.memref_load(fx.slice(x, (i, None)), j), out, (3, t))

    run(body, x, out, block=30, static=static)
    np.testing.assert_array_equal(out, np.tile(x.ravel("F"), (4, 1)))


@both_layouts
@pytest.mark.parametrize(
    "index",
    [np.s_[1:4, 2], np.s_[::-2, 1:], np.s_[..., -3:100], np.s_[2:], np.s_[4:2, :], np.s_[-9:5:3, 5:0:-2]],
    ids=str,
)
def test_python_slices(index, static):
    x, out = random((6, 7), "int32"), np.full(50, -7, np.int32)

    def body(x, out):
        part = x[index]
        if fx.thread_idx.x < fx.size(part):
            out[fx.thread_idx.x] = part[fx.thread_idx.x]

    run(body, x, out, block=50, static=static)
    wanted = x[index].ravel("F")
    np.testing.assert_array_equal(out, [*wanted, *[-7] * (50 - wanted.size)])


@pytest.mark.emulated
def test_stores_convert(target):
    integers, halves, flags = np.full(8, -7, np.int32), np.full(4, -7, np.float16), np.zeros(4, bool)

    def body(integers, halves, flags):
        integers[0] = 1.5
        integers.iter[1] = fx.Float32(fx.thread_idx.x) - 2.75
        integers[2:6] = fx.Float32x4([3.5, 4.5, 5.5, 6.5])
        integers[6:].fill(9.9)
        fx.memref_store_vec(fx.memref_load_vec(integers[2:6]), halves)
        flags.store(fx.Int32x4([0, 256, 1, 0]))

    run(body, integers, halves, flags)
    assert integers.tolist() == [1, -2, 3, 4, 5, 6, 9, 9]
    assert halves.tolist() == [3, 4, 5, 6]
    assert flags.view(np.uint8).tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("order", ["C", "F"])
def test_load_counts_the_first_mode_fastest(target, order):
    x, out = np.asarray(random((6, 4), "float16"), order=order), np.full(25, -7, np.float16)

    def body(x, out):
        registers = fx.make_rmem_tensor(fx.make_ordered_layout((6, 4), (1, 0)), x.dtype)
        registers.store(x.load())
        out[:24].store(registers.load())
        out[24] = x.load()[5, 1]

    run(body, x, out)
    np.testing.assert_array_equal(out, [*x.ravel("F"), x[5, 1]])


def test_register_views_alias_and_take_run_time_indices(target):
    out = np.full((4, 2), -7, np.int32)

    def body(out):
        registers = fx.make_rmem_tensor((2, 2), fx.Int32)
        registers.fill(1)
        registers[None, 1].store(fx.Int32x2([5, 6]))
        for _ in range(3):
            registers[0, 1] = registers[0, 1] + 10
        out[fx.thread_idx.x, 0] = registers[fx.thread_idx.x]
        out[fx.thread_idx.x, 1] = sum(registers)

    run(body, out, block=4)
    assert out.tolist() == [[1, 43], [1, 43], [35, 43], [6, 43]]


@pytest.mark.parametrize("kind", [fx.Int32, fx.Uint32, fx.Int64, fx.Uint64])
@pytest.mark.emulated
def test_pointer_arithmetic(target, kind):
    x, out = random(32, "float32"), np.full((8, 4), -7, np.float32)

    def body(x, out):
        p, t = fx.get_iter(x), kind(fx.thread_idx.x)
        out[t, 0] = (p + t)[3]
        out[t, 1] = fx.ptr_load(fx.add_offset(p, 20) - t)
        fx.ptr_store((p + t * 4).load(fx.Float32x4)[2], out[t, None].iter + 2)
        walker = p + 1
        for _ in range(fx.thread_idx.x):
            walker = walker + 2
        out[t, 3] = walker.view(fx.make_layout(2, 5))[1]

    run(body, x, out, block=8)
    t = np.arange(8)
    np.testing.assert_array_equal(out.T, [x[t + 3], x[20 - t], x[4 * t + 2], x[2 * t + 6]])


@pytest.mark.parametrize("kind", [fx.Uint8, fx.Uint32])
def test_narrow_and_unsigned_coordinates(target, kind):
    x, out = random(400, "int32"), np.full((2, 200), -7, np.int32)

    def body(x, out):
        t = kind(fx.thread_idx.x)
        out[0, t], out[1, t] = x[::-2][t], x.iter.view(fx.make_layout((200, 200), (1, 1)))[t, t]

    run(body, x, out, block=200)
    np.testing.assert_array_equal(out, [x[::-2], x[::2]])


def test_packed_four_bit_elements_move_as_bytes(target):
    x, out = random(32, "int8"), np.full(32, -7, np.int8)

    def body(x, out):
        source, dest = (fx.recast_iter(fx.Int4, t.iter) for t in (x, out))
        t, layout = fx.thread_idx.x, fx.make_layout(32, 1)
        registers, atom = fx.make_rmem_tensor(layout, fx.Int4), fx.make_copy_atom(fx.UniversalCopy64b(), fx.Int4)
        fx.copy(atom, (source + 32 * t).view(layout), registers)
        fx.copy(atom, registers, (dest + 32 - 32 * t).view(layout))

    run(body, x, out, block=2)
    np.testing.assert_array_equal(out, np.roll(x, 16))


def test_recasts_and_integer_addresses(target):
    x, out = random(8, "float32"), np.full(5, -7, np.int64)

    def body(x, out):
        kind = fx.PointerType.get(fx.Int32, fx.AddressSpace.Global, 4)
        out[0] = fx.recast_iter(fx.Uint8, x.iter + 1)[2]
        out[1] = fx.recast_iter(kind, x.iter)[3]
        out[2] = fx.inttoptr(kind, fx.ptrtoint(x.iter) + 20).load()
        out[3] = fx.make_ptr(kind, [fx.ptrtoint(x.iter + 6)]).load()
        scratch = fx.make_ptr(fx.PointerType.get(fx.Int32, fx.AddressSpace.Register), dict_attrs={"allocSize": 2})
        layout = fx.LayoutType.get(2, 1)
        other = fx.memref_alloca(fx.MemRefType.get(fx.T.i32, layout), layout)
        scratch[1], other[1] = 40, 2
        out[4] = scratch[1] + other[1]

    run(body, x, out)
    assert out.tolist() == [x.view(np.uint8)[6], *x.view(np.int32)[[3, 5, 6]], 42]


def test_swizzled_pointers_and_views(target):
    x, out = np.arange(64, dtype=np.int32), np.full((3, 32), -7, np.int32)

    def body(x, out):
        swizzle, t = fx.static(fx.SwizzleType.get(2, 1, 2)), fx.thread_idx.x
        pointer = fx.apply_swizzle(x.iter, swizzle) + 9
        out[0, t] = pointer[t]
        out[1, t] = pointer.view(fx.make_layout((4, 8), (1, 4)))[None, t // 4][t % 4]
        out[2, t] = fx.make_view(x.iter, fx.make_composed_layout(swizzle, 9, fx.make_layout(32, 1)))[t]

    run(body, x, out, block=32)
    plain = np.arange(32) + 9
    np.testing.assert_array_equal(out, np.tile(plain ^ ((plain >> 2) & 6), (3, 1)))


@both_layouts
def test_coordinate_tensors_guard_ragged_tiles(target, static):
    x, padded = random((5, 7), "float32"), np.full((8, 8), -7, np.float32)

    def body(x, out):
        threads, block = fx.make_ordered_layout((2, 2), (1, 0)), (fx.block_idx.x, fx.block_idx.y)
        where = fx.make_view(fx.make_coord(0, 0), fx.make_identity_layout(x.shape))
        source, dest, coords = (
            fx.local_partition(fx.local_tile(t, (4, 4), block), threads, fx.thread_idx.x) for t in (x, out, where)
        )
        for k in fx.range_constexpr(4):
            if fx.elem_less(coords[k], x.shape):
                dest[k] = source[k] + fx.Float32(100 * fx.thread_idx.x)

    run(body, x, padded[:5, :7], block=4, grid=(2, 2), static=static)
    wanted = np.full((8, 8), -7, np.float32)
    wanted[:5, :7] = x + np.tile(np.float32([[0, 100], [200, 300]]), (3, 4))[:5, :7]
    np.testing.assert_array_equal(padded, wanted)


def test_a_scalar_coordinate_tensor_loads_as_a_vector(target):
    out = np.full((2, 6), -7, np.int32)

    def body(out):
        out[fx.thread_idx.x, None] = fx.make_view(fx.thread_idx.x, fx.make_layout((2, 3), (100, 10))).load()

    run(body, out, block=2)
    assert out.tolist() == [[0, 100, 10, 110, 20, 120], [1, 101, 11, 111, 21, 121]]


def test_views_made_by_the_launcher_reach_the_kernel(target):
    x, out = random((6, 8), "float32"), np.full(4, -7, np.float32)

    @flyc.kernel
    def gather(row, pointer, layout, out):
        out[fx.thread_idx.x] = row[fx.thread_idx.x] + pointer[layout(fx.thread_idx.x)]

    @flyc.jit
    def launch(x, out, which: fx.Int32):
        gather(fx.logical_divide(x[which, None], 4)[None, 1], x.iter + 3, fx.make_layout(4, which), out).launch(block=4)

    launch(x, out, 2)
    np.testing.assert_array_equal(out, x[2, 4:] + x.ravel()[3:11:2])


def test_offsets_and_sizes_do_not_wrap_at_32_bits(target):
    x, out = np.zeros(1, np.int8), np.zeros(4, np.int64)

    def body(x, out):
        n = 65536 + fx.thread_idx.x
        out[0] = fx.size(fx.make_shape(n, n))
        out[1] = fx.make_layout((5, 2**30), (2**30, 1))(n - 65532, 1)
        tall = fx.make_view(x.iter, fx.make_layout((n, n), (n, 1)))
        out[2] = fx.ptrtoint(tall[n - 1, None].iter) - fx.ptrtoint(x.iter)
        out[3] = fx.ptrtoint(x.iter + fx.Uint32(n) * fx.Uint32(65535)) - fx.ptrtoint(x.iter)

    run(body, x, out)
    assert out.tolist() == [2**32, 2**32 + 1, 65535 * 65536, 65535 * 65536]


def test_members_and_printing():
    seen = []

    @flyc.kernel
    def look(t):
        registers = fx.make_rmem_tensor((2, 4), fx.Float32)
        row = t[fx.thread_idx.x, None]
        seen.extend([str(t), str(registers), str(t.iter + 1), str(fx.make_coord(None, fx.thread_idx.x))])
        seen.append((t.dtype, t.element_type, t.value_type, t.address_space, registers.memspace, t.leading_dim))
        seen.append((t.alignment, row.alignment, (row.iter + 2).alignment, t[None, fx.thread_idx.x].alignment))
        seen.append((fx.get_layout(t) == t.layout, t.stride[1], str(fx.to_llvm_ptr(t.iter).type)))
        seen.append(fx.assume(fx.PointerType.get(fx.Float32, alignment=64), t.iter).alignment)

    @flyc.jit
    def launch(t):
        look(t).launch()

    launch(flyc.from_dlpack(np.zeros((4, 32), np.float32), assumed_align=16).mark_layout_dynamic(1, 16))
    assert seen == [
        "Tensor<f32, global, (?,?):(?{i64 div=16},1), align<16>>",
        "Tensor<f32, register, (2,4):(1,2)>",
        "Pointer<f32, global>",
        "IntTuple<(*,?)>",
        (fx.Float32, fx.Float32, fx.Float32, fx.AddressSpace.Global, fx.AddressSpace.Register, 1),
        (16, 16, 8, 4),
        (True, 1, "!llvm.ptr<1>"),
        64,
    ]


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: x[None, fx.thread_idx.x], ArgumentError, "has rank 2, but the shape 4096 has rank 1"),
        (lambda x: x[1.5], ArgumentError, "index: .*1.5"),
        (lambda x: x[::0], ArgumentError, "step"),
        (lambda x: x[: fx.thread_idx.x].load(), ArgumentError, "static shape"),
        (lambda x: x[:4].store(fx.Float32x2(0.0)), ArgumentError, "has 2 elements"),
        (lambda x: fx.make_rmem_tensor(4, fx.Int32)[4], BoundsError, "4 is outside"),
        (lambda x: fx.make_rmem_tensor(fx.thread_idx.x, fx.Int32), ArgumentError, "static layout"),
        (lambda x: fx.make_fragment_like(fx.make_view(0, x.layout)), ArgumentError, "dtype: it is needed"),
        (lambda x: fx.make_view(x, x.layout), ArgumentError, "get_iter"),
        (lambda x: fx.get_dyn_shared().store(x[:4].load()), ArgumentError, "recast_iter"),
    ],
)
def test_mistakes_raise_at_the_users_line(mistake, error, message):
    def body(x):
        mistake(x)

    with pytest.raises(error, match=rf"test_tensors.py:\d+: .*{message}"):
        traced(body, "gfx942", "float32")
