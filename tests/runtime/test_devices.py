"""A real or emulated GPU, without PyTorch."""

import threading

import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl import ArgumentError, DeviceError, dtypes
from flydsl.runtime.arrays import memory
from tests.support.device_arrays import from_device, to_device
from tests.support.launchers import axpy

pytestmark = pytest.mark.emulated
RANDOM = np.random.default_rng(0)


def test_device_arrays_stay_on_their_device(device, monkeypatch):
    x, y = RANDOM.standard_normal((2, 100), np.float32)
    there = to_device(device, y)
    monkeypatch.setenv("FLYDSL_GPU_ARCH", "sm_80")  # their own device decides
    axpy(to_device(device, x), there, 2.0, 100)
    np.testing.assert_array_equal(from_device(there), y + 2 * x)
    with pytest.raises(ArgumentError, match=r"y: is on GPU 0 .*, but x is on the host"):
        axpy(x, there, 2.0, 100)
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    axpy(to_device(device, x), there, 4.0, 100)
    np.testing.assert_array_equal(from_device(there), y + 2 * x + 4 * x)


def test_a_raw_pointer_finds_its_device(device):
    x, y = RANDOM.standard_normal((2, 10), np.float32)
    there = [to_device(device, array) for array in (x, y)]
    axpy(*(flyc.from_c_void_p(fx.Float32, array.address) for array in there), 1.0, 10)
    np.testing.assert_array_equal(from_device(there[1]), y + x)


def test_fills_of_every_width(device):
    for value in (np.uint8(200), np.int16(-2), np.float32(-np.inf), np.int64(-1), np.float64(-np.inf)):
        array = to_device(device, np.zeros(15, value.dtype))
        device.fill(array.address + value.itemsize, value.tobytes(), 13, 0)
        assert from_device(array).tolist() == [0, *[value.item()] * 13, 0]
    ones = to_device(device, np.zeros(4, np.float32))
    device.fill(ones.address, np.float32(1).tobytes(), 4, 0)
    axpy(ones, ones, 2.0, 4)
    assert from_device(ones).tolist() == [3] * 4


def test_the_next_call_works_after_memory_ran_out(device):
    with pytest.raises(DeviceError, match=r"(?i)out.?of.?memory"):
        memory.allocator("dlpack", device, dtypes.uint8, (2**45,), (1,))()
    y = np.ones(4, np.float32)
    axpy(y.copy(), y, 1.0, 4)
    assert y.tolist() == [2] * 4


def test_all_of_shared_memory_can_be_dynamic(device):
    words = device.target.shared_bytes // 4

    @flyc.kernel
    def reverse(out):
        shared = fx.get_dyn_shared(fx.Int32) + (words - 64)
        shared[fx.thread_idx.x] = fx.thread_idx.x
        fx.barrier()
        out[fx.thread_idx.x] = shared[63 - fx.thread_idx.x]

    @flyc.jit
    def launch(out, size: fx.Int32):
        reverse(out).launch(block=64, smem=size)

    out = np.full(64, -1, np.int32)
    launch(out, 4 * words)
    assert out.tolist() == list(range(63, -1, -1))
    with pytest.raises(ValueError, match=f"smem: .* needs {4 * words + 4:,} B"):
        launch(out, 4 * words + 4)


def test_threads_share_a_function(device):
    x = to_device(device, np.ones(8, np.float32))
    totals = [to_device(device, np.zeros(8, np.float32)) for _ in range(4)]

    def work(index):
        for _ in range(10):
            axpy(x, totals[index], float(index), 8 - index)

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [from_device(total).tolist() for total in totals] == [[10 * i] * (8 - i) + [0] * i for i in range(4)]
