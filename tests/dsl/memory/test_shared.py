"""Shared memory, and the types that are stored in it."""

import ctypes

import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl import ArgumentError, TargetError, TraceError
from flydsl.dsl.storage import dsl_align_of, dsl_size_of
from flydsl.errors import BoundsError
from tests.support.one_kernel import compiled, random, run, traced
from tests.support.targets import ISAS


@fx.struct
class Point:
    flag: fx.Boolean
    weight: fx.Float64
    count: "fx.Int16"

    def doubled(self):
        return self.replace(weight=self.weight * 2.0)


@fx.union
class Either:
    words: fx.Array[fx.Int32, 3]
    real: fx.Float32


@fx.struct
class Scratch:
    tag: fx.Int8
    point: Point
    either: Either


def test_layout_follows_c():
    def record(base, **fields):
        return type("C", (base,), {"_fields_": list(fields.items())})

    point = record(ctypes.Structure, flag=ctypes.c_bool, weight=ctypes.c_double, count=ctypes.c_int16)
    either = record(ctypes.Union, words=ctypes.c_int32 * 3, real=ctypes.c_float)
    scratch = record(ctypes.Structure, tag=ctypes.c_int8, point=point, either=either)
    for ours, theirs in ((Point, point), (Either, either), (Scratch, scratch)):
        assert (dsl_size_of(ours), dsl_align_of(ours)) == (ctypes.sizeof(theirs), ctypes.alignment(theirs))
    padded = fx.Struct["a" : fx.Int8, "b" : fx.Align[fx.Int16, 32], "c" : fx.Array[fx.Int8, 3, 16]]
    assert (dsl_size_of(padded), dsl_align_of(padded)) == (64, 32)
    assert dsl_size_of(fx.Union["a" : fx.Array[fx.Int8, 9], "b" : fx.Int32]) == 12


@pytest.mark.emulated
def test_structs_and_unions_in_shared_memory(target):
    out = np.full(6, -7, np.float64)

    def body(out):
        scratch = fx.SharedAllocator().allocate(Scratch)
        if fx.thread_idx.x == 0:
            scratch.tag.poke(-3)
            scratch.point.poke(Point(True, weight=1.25, count=300).doubled())
            scratch.either.words.poke([0, 11, 12])
            scratch.either.real.poke(1.0)
        fx.barrier()
        if fx.thread_idx.x == 1:
            whole = scratch.peek()
            words = whole.either.words.peek()
            for k, value in enumerate(
                [whole.tag, whole.point.flag, whole.point.weight, whole.point.count, words[0], words[2]]
            ):
                out[k] = value

    run(body, out, block=2)
    assert out.tolist() == [-3, 1, 2.5, 300, 0x3F800000, 12]


def test_struct_values_are_arguments_and_are_carried(target):
    out = np.full(2, -7, np.float64)

    @flyc.kernel
    def grow(point, out):
        for _ in range(point.count):
            point = point.doubled()
        out[0], out[1] = point.weight, point.flag

    @flyc.jit
    def launch(out, n: fx.Int32):
        grow(Point(n > 1, 1.5, n), out).launch()

    launch(out, 3)
    assert out.tolist() == [12, 1]
    with pytest.raises(AttributeError):
        Point(True, 1.0, 2).count = 3


@pytest.mark.parametrize("static", [True, False])
def test_allocations_are_aligned_and_do_not_overlap(target, static):
    x, out = random(64, "float32"), np.full((2, 64), -7, np.float32)
    totals = []

    def body(x, out):
        allocator, t = fx.SharedAllocator(static=static), fx.thread_idx.x
        raw = allocator.allocate(67).peek()
        values = allocator.allocate(fx.Array[fx.Float32, 64], 128).peek()
        totals.append((allocator.allocated_bytes, values.ptr.alignment, isinstance(allocator, fx.Arena)))
        raw[t], values[t] = t, x[t]
        fx.barrier()
        out[0, t], out[1, t] = raw[63 - t], values.view(fx.make_layout((8, 8), (8, 1)))[t]

    run(body, x, out, block=64)
    assert totals == [(384, 128, True)]
    np.testing.assert_array_equal(out, [np.arange(64)[::-1], x.reshape(8, 8).T.ravel()])


def large_and_dynamic(out):
    """Fills 8 KiB + 50 KiB of fixed memory and 1 KiB of dynamic memory with distinct numbers, then adds them up."""
    dynamic, allocator, t = fx.get_dyn_shared(fx.Int32), fx.SharedAllocator(), fx.thread_idx.x
    small, large = (allocator.allocate(fx.Array[fx.Int32, size]).peek().ptr for size in (2048, 12800))
    parts = [(small, 2048, 1), (large, 12800, 2), (dynamic, 256, 3)]
    for pointer, size, factor in parts:
        for k in range(t, size, 256):
            pointer[k] = k * factor
    fx.barrier()
    for place, (pointer, size, _) in enumerate(parts):
        total = 0
        for k in range(255 - t, size, 256):
            total += pointer[k]
        fx.atomic_add(out.iter + place, total)


@pytest.mark.emulated
def test_more_than_48_kib_beside_dynamic_memory(target):
    out = np.zeros(3, np.int32)
    run(large_and_dynamic, out, block=256, smem=1024)
    assert out.tolist() == [sum(range(2048)), 2 * sum(range(12800)), 3 * sum(range(256))]


@pytest.mark.parametrize("name", ISAS)
def test_only_nvidia_moves_large_allocations_to_dynamic_memory(name):
    usage = compiled(large_and_dynamic, name, "int32", block=256, smem=1024).usage
    assert usage.static_shared_bytes == (8 if name.startswith("sm") else 58) * 1024


def test_an_arena_carves_up_any_memory(target):
    out = np.full(8, -7, np.int32)

    def body(out):
        class InOutput(fx.Arena):
            base_ptr = out.iter

        arena = InOutput()
        arena.allocate(fx.Int32).poke(5)
        arena.allocate(fx.Int32x4).poke(6)

    run(body, out)
    assert out.tolist() == [5, -7, -7, -7, 6, 6, 6, 6]


def floats():
    return fx.SharedAllocator().allocate(fx.Array[fx.Float32, 8]).peek()


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: fx.SharedAllocator().allocate(65537), TargetError, "needs 65,552 B .* gfx942 has 65,536 B"),
        (lambda: [fx.SharedAllocator(), fx.SharedAllocator()], TraceError, "only one"),
        (lambda: fx.SharedAllocator().base_ptr, TraceError, "no base pointer"),
        (lambda: fx.SharedAllocator().allocate(fx.Tensor), ArgumentError, "cannot be stored"),
        (lambda: fx.SharedAllocator().allocate(fx.Int4), ArgumentError, "cannot be stored"),
        (lambda: fx.SharedAllocator().allocate(4, 3), ArgumentError, "alignment: 3"),
        (lambda: floats()[8], BoundsError, "8 is outside"),
        (lambda: floats().view(fx.make_layout(3, 4)), BoundsError, "spans 9 elements"),
        (lambda: fx.Array[fx.Int8, 0], ArgumentError, "size: 0"),
        (lambda: Either(1), ArgumentError, "has no values"),
        (lambda: Point(True, 1.0, 2).replace(size=1), ArgumentError, "size: Point has only"),
    ],
)
def test_mistakes_raise_at_the_users_line(mistake, error, message):
    def body(x):
        mistake()

    with pytest.raises(error, match=rf"test_shared.py:\d+: .*{message}"):
        traced(body, "gfx942", "float32")
