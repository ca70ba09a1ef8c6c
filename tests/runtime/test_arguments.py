"""What a jit function can be passed."""

import ctypes
import dataclasses

import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl import ArgumentError, KernelFault, dtypes
from flydsl.backend import simulator
from flydsl.compiler import protocol
from flydsl.runtime.arrays import description as arrays
from tests.support.launchers import axpy, count_traces, store

RANDOM = np.random.default_rng(0)


@flyc.kernel
def copy_kernel(source, dest):
    dest[fx.block_idx.x, fx.thread_idx.x] = source[fx.block_idx.x, fx.thread_idx.x]


@flyc.jit
def copy(source: fx.Tensor, dest: fx.Tensor):
    rows, columns = source.shape.unpack()
    copy_kernel(source, dest).launch(grid=rows, block=columns)


class Foreign:
    """An array of some other library."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def random_bytes(shape, dtype):
    high = 2 if dtype is dtypes.bool_ else 120  # no float is a NaN
    return RANDOM.integers(1, high, (*shape[:-1], shape[-1] * dtype.itemsize), np.uint8).view(dtype.numpy)


@pytest.mark.parametrize("dtype", dtypes.BY_NAME.values(), ids=str)
def test_every_dtype_from_numpy_torch_and_dlpack(dtype):
    import torch

    data = random_bytes((3, 5), dtype)
    tensor = torch.from_numpy(data.view(np.uint8)).view(getattr(torch, dtype.name))
    for source in (data, tensor, Foreign(tensor)):
        out = np.zeros_like(data)
        copy(source, out)
        assert out.tobytes() == data.tobytes()
        assert arrays.describe(source, "source").dtype is dtype


@pytest.mark.emulated
def test_strided_views_are_read_and_written_in_place(target):
    source = RANDOM.standard_normal((9, 12), np.float32)
    whole = np.full((8, 9), -7, np.float32)
    expected = whole.copy()
    expected[1:7:2, 2:6] = source[8:2:-2, 3:7]
    copy(source[8:2:-2, 3:7], whole[1:7:2, 2:6])
    np.testing.assert_array_equal(whole, expected)
    expected[::2, ::3] = source[::-3, :8:2].T
    copy(flyc.from_dlpack(source[::-3, :8:2].T), flyc.from_dlpack(whole[::2, ::3]))
    np.testing.assert_array_equal(whole, expected)


@pytest.mark.emulated
def test_arguments_that_alias_still_do_on_the_device(target):
    @flyc.jit
    def twice(x, y, same_as_y, n: fx.Constexpr[int]):
        axpy(x, y, 1.0, n)
        axpy(same_as_y, x, 1.0, n)

    x, y = RANDOM.standard_normal((2, 70), np.float32)
    x0, y0 = x.copy(), y.copy()
    twice(x, y, y[:], 70)
    np.testing.assert_array_equal([x, y], [x0 + (y0 + x0), y0 + x0])


@pytest.mark.emulated
def test_scalars_of_every_width_arrive(target):
    @flyc.jit
    def integers(out, a: fx.Int8, b: fx.Uint8, c: fx.Int16, d: fx.Uint32, e: fx.Int64, f: fx.Boolean, g, h, i):
        store(out, a, b, c, d, e, f, g, h, i)

    @flyc.jit
    def floats(out, a: fx.Float16, b: fx.BFloat16, c: fx.Float32, d: fx.Float64, e: fx.Float8E4M3FN, f):
        store(out, a, b, c, d, e, f)

    given = [-128, 240, -3000, 2**32 - 1, -(2**62), True, -5, 2**40, np.uint16(65535)]
    out = np.full(9, -1, np.int64)
    integers(out, *given)
    assert out.tolist() == given
    out = np.full(6, np.nan)
    floats(out, 0.1, -0.1, 1e60, 0.1, -1.7, 0.1)
    assert out.tolist() == [np.float16(0.1).item(), -0.10009765625, np.inf, 0.1, -1.75, np.float32(0.1).item()]


def test_marks_choose_what_is_static(monkeypatch):
    traced = count_traces(monkeypatch)

    @flyc.jit
    def shape_of(tensor: fx.Tensor, out):
        entries = (*tensor.shape.unpack(), *tensor.stride.unpack())
        store(out, *entries, *[int(isinstance(entry, int)) for entry in entries])

    def seen(argument):
        out = np.full(8, -1)
        shape_of(argument, out)
        return out.tolist()

    x = np.zeros((6, 8), np.float32)
    assert seen(x) == seen(flyc.from_dlpack(x).mark_layout_dynamic()) == [6, 8, 8, 1, 0, 0, 0, 1]
    assert seen(x.T) == [8, 6, 1, 8, 0, 0, 1, 0]
    assert seen(flyc.from_torch_tensor(x, assumed_align=8)) == [6, 8, 8, 1, 1, 1, 1, 1]
    assert seen(flyc.from_dlpack(x, use_32bit_stride=True).mark_stride_dynamic([-2], [4])) == [6, 8, 8, 1, 1, 1, 0, 1]
    assert seen(flyc.from_dlpack(x).mark_shape_dynamic(0, 2)) == [6, 8, 8, 1, 0, 1, 1, 1]
    before = len(traced)
    assert seen(flyc.from_dlpack(x[:4]).mark_shape_dynamic(0, 2))[0] == 4 and seen(x[:3, :5])[:2] == [3, 5]
    assert len(traced) == before
    with pytest.raises(ArgumentError, match="tensor: extent 0 is 5, not a multiple of 2"):
        seen(flyc.from_dlpack(x[:5]).mark_shape_dynamic(0, 2))
    with pytest.raises(ArgumentError, match=r"tensor: its address .* assumed_align=16"):
        seen(flyc.from_dlpack(x[:, 1:], assumed_align=16))
    with pytest.raises(ArgumentError, match="leading_dim: axis 0 has the stride 8"):
        flyc.from_dlpack(x).mark_layout_dynamic(leading_dim=0)
    with pytest.raises(ArgumentError, match="divisibility: 3 is not a power of two"):
        flyc.from_dlpack(x).mark_shape_dynamic(0, 3)


def test_extents_past_32_bits_arrive_whole():
    @flyc.jit
    def size_of(tensor, out):
        store(out, tensor.shape.unpack()[0], fx.size(tensor.layout).unpack())

    out = np.zeros(2, np.int64)
    size_of(np.broadcast_to(np.zeros(3, np.int8), (2**32 + 8, 3)), out)
    assert out.tolist() == [2**32 + 8, 3 * (2**32 + 8)]


def test_raw_pointers():
    @flyc.jit
    def through(pointer: fx.Pointer, unused: fx.Pointer, value: fx.Int32):
        store(pointer + 1, value)

    out = np.zeros(3, np.int32)
    null = flyc.from_c_void_p(fx.Int32, None)
    through(flyc.from_c_void_p(fx.Int32, ctypes.c_void_p(out.ctypes.data), assumed_align=4), null, 9)
    assert out.tolist() == [0, 9, 0]
    with pytest.raises(ArgumentError, match="pointer: 0x10 is not memory"):
        through(flyc.from_c_void_p(fx.Int32, 16), null, 9)
    with pytest.raises(KernelFault):
        through(null, flyc.from_c_void_p(fx.Int32, out.ctypes.data), 9)


def test_constants_types_keywords_and_defaults():
    @flyc.jit
    def apply(out, *rest, function: fx.Constexpr, kind: type = fx.Int8, pair: fx.Constexpr[tuple] = (1, 2)):
        store(out, *[function(item).to(kind) for item in rest], sum(pair))

    out = np.zeros(3, np.int64)
    apply(out, 100, 3, function=lambda v: v * 2)
    assert out.tolist() == [-56, 6, 3]
    apply(out, 100, function=lambda v: v * 3, kind=fx.Int16, pair=(4, 5))
    assert out.tolist() == [300, 9, 3]


def test_composite_and_registered_arguments():
    @dataclasses.dataclass
    class Job:
        out: object
        values: tuple

    class Image:
        def __init__(self, pixels, gain):
            self.pixels, self.gain = pixels, gain

    class Plain(Image):
        pass

    class TracedImage:
        def __init__(self, pixels, gain):
            self.first = pixels, gain * 2

    flyc.JitArgumentRegistry.register(Image, dsl_type=TracedImage)(lambda image: (image.pixels, image.gain))
    flyc.JitArgumentRegistry.register(Plain)(lambda image: flyc.from_dlpack(image.pixels))

    @flyc.jit
    def run(job, image, plain: fx.Tensor):
        store(job.out, *job.values)
        store(*image.first)
        store(plain, plain.shape.unpack())

    a, b, c = np.zeros((3, 2), np.float32)
    run(Job(a, (1, 2.5)), Image(b, 3.5), Plain(c, None))
    assert [a.tolist(), b[0], c[0]] == [[1, 2.5], 7, 2]
    assert flyc.JitArgumentRegistry.get(Image)[1] is TracedImage and flyc.JitArgumentRegistry.get(Job) == (None, None)


def test_an_empty_grid_launches_nothing(target):
    y = np.ones(4, np.float32)
    axpy(y[:0], y, 2.0, 0)
    assert y.tolist() == [1] * 4


VECTOR = np.zeros(4, np.float32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1.0], VECTOR, 1.0, 4), "x: an fx.Tensor parameter takes a NumPy, torch or DLPack array, not list"),
        ((VECTOR.astype(complex), VECTOR, 1.0, 4), "x: complex128 is not a supported dtype"),
        ((VECTOR.astype(">f4"), VECTOR, 1.0, 4), "x: >f4 is not a supported dtype"),
        ((VECTOR[::2], VECTOR, 1.0, 2), "x: a tensor with a dynamic layout needs an axis of stride 1"),
        ((np.zeros(17, np.uint8)[1:].view(np.float32), VECTOR, 1.0, 4), "x: its address .* is not aligned"),
        ((np.zeros(4, "f4,u1")["f0"], VECTOR, 1.0, 4), r"x: its strides of \(5,\) bytes"),
        ((VECTOR, VECTOR, "1", 4), "a: an fx.Float32 parameter takes a number, not '1'"),
        ((VECTOR, VECTOR, 1.0, 4.5), "n: an fx.Int32 parameter takes an integer, not 4.5"),
        ((VECTOR, VECTOR, 1.0, 2**31), "n: 2147483648 does not fit in fx.Int32"),
        ((VECTOR, VECTOR, 1.0, -500), "grid: .* negative grid"),
        ((VECTOR, VECTOR, 1.0, 4, "fast"), "stream: a stream is None, a raw handle or"),
        ((VECTOR, VECTOR), "axpy.*missing a required argument: 'a'"),
    ],
)
def test_bad_arguments_are_named_at_the_users_line(arguments, message):
    with pytest.raises(ArgumentError, match=rf"test_arguments.py:\d+: {message}"):
        axpy(*arguments)


def test_tensors_without_plain_memory_are_refused():
    import torch

    for tensor, message in [
        (torch.zeros(4, device="meta"), "is on the device 'meta'"),
        (torch.zeros(4).to_sparse(), "a sparse or nested tensor"),
        (torch.ones(4, dtype=torch.complex64).conj().imag, "its negation is still pending"),
    ]:
        with pytest.raises(ArgumentError, match=f"x: {message}"):
            axpy(tensor, VECTOR, 1.0, 4)


def test_a_read_only_array_is_never_written(monkeypatch):
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    frozen = np.frombuffer(bytes(16), np.float32)
    with pytest.raises(KernelFault):
        axpy(np.ones(4, np.float32), frozen, 1.0, 4)
    assert not frozen.any()


@fx.struct
class Settings:
    repeats: fx.Constexpr[int]
    gain: fx.Int32


def test_a_constexpr_field_stays_a_python_value(target):
    @flyc.jit
    def launch(out: fx.Tensor, settings: Settings):
        assert type(settings.repeats) is int and not settings.gain.is_static()
        store(out, *[settings.gain] * settings.repeats)

    for repeats, gain in (1, 5), (3, 6), (3, 7):
        launch(out := np.zeros(4, np.int32), Settings(repeats, gain))
        assert out.tolist() == [gain] * repeats + [0] * (4 - repeats)
    assert protocol.dsl_size_of(Settings) == 4


@flyc.kernel
def follow(address, hops: fx.Constexpr, out: fx.Tensor):
    for _ in fx.range_constexpr(hops):
        address = fx.inttoptr(fx.PointerType.get(fx.Int64), address).load()
    out[0] = address


@flyc.jit
def chase(address: fx.Int64, hops: fx.Constexpr, out: fx.Tensor):
    follow(address, hops, out).launch()


def test_the_simulator_follows_raw_addresses(monkeypatch):
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    leaf, out = np.array([41, 42]), np.zeros(1, np.int64)
    table = np.array([leaf.ctypes.data + 8, leaf.ctypes.data + 16])
    chase(leaf.ctypes.data, 1, out)
    assert out[0] == 41
    with simulator.session(memory=[table, leaf]):
        chase(table.ctypes.data, 2, out)
        assert out[0] == 42
        with pytest.raises(KernelFault, match="out of bounds"):
            chase(leaf.ctypes.data + 12, 1, out)
    with pytest.raises(KernelFault, match="out of bounds"):
        chase(4096, 1, out)
