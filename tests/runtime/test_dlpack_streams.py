"""Arrays that come by DLPack: the order of their streams, their lifetimes, and memory for their results.

The fake driver shows what is asked of a GPU. The `gpu` tests make each race as wide as they can on a real one.
"""

import gc
import time
import weakref

import numpy as np
import pytest
import torch

import flydsl.compiler as flyc
import flydsl.expr as fx
import flydsl.graph as fg
from flydsl import DeviceError, dtypes
from flydsl.runtime import placement
from flydsl.runtime.arrays import memory
from tests.support.device_arrays import from_device, to_device
from tests.support.fake_cuda import eventually, fake_card

X = np.random.default_rng(0).integers(-9, 9, (8, 32)).astype(np.float32)
SIDE, THEIRS = 70, 80
SPIN = 200_000_000  # clocks, about a tenth of a second


class Foreign:
    """Another library's array, of which flydsl sees only the protocol."""

    def __init__(self, inner, own_stream=None):
        self.inner, self.own_stream, self.asked = inner, own_stream, []

    def __dlpack_device__(self):
        return self.inner.__dlpack_device__()

    def __dlpack__(self, *, stream=None, **_):
        self.asked.append(stream)
        return self.inner.__dlpack__(stream=-1)

    def __array_namespace__(self):
        return self

    def from_dlpack(self, array):
        array.__dlpack__(stream=self.own_stream)
        return array


@flyc.kernel
def _double(x):
    x[fx.thread_idx.x] = x[fx.thread_idx.x] * 2


@flyc.jit
def double(x, stream: fx.Stream = fx.Stream(None)):
    _double(x).launch(block=32, stream=stream)


def two_steps():
    return fg.jit(lambda x: fg.sum((x * 2).named("wide"), 1), schedule=lambda s: s["wide"].compute_root())


@pytest.fixture
def driver():
    with fake_card() as fake:
        fake.log = []
        yield fake


def heard(driver, *kinds):
    return [entry[: 2 if entry[0] == "launch" else 3] for entry in driver.log if entry[0] in kinds]


def test_a_producer_is_asked_for_the_stream_of_a_launcher_and_then_waits_for_it(driver):
    x = Foreign(to_device(driver.gpu, X[0]), THEIRS)
    double(x, SIDE)
    assert x.asked[-1] == SIDE
    launch, *waits = heard(driver, "launch", "wait")
    assert launch == ("launch", SIDE) and ("wait", THEIRS, SIDE) in waits


@pytest.mark.parametrize("updates", [False, True])
def test_a_producer_is_asked_for_the_current_stream_of_a_program(driver, monkeypatch, updates):
    monkeypatch.setattr(placement, "_stream_getter", lambda *_: lambda: SIDE)
    x = Foreign(to_device(driver.gpu, X), THEIRS)
    function = fg.jit(lambda x: x + 1, donate=("x",) * updates)
    for _ in range(2):
        x.asked.clear(), driver.log.clear()
        function(x)
        assert x.asked[-1] == SIDE and heard(driver, "launch") == [("launch", SIDE)]
        assert (("wait", THEIRS, SIDE) in driver.log) == updates


def test_a_capture_gets_no_events(driver):
    driver.capturing.add(SIDE)
    x = Foreign(to_device(driver.gpu, X[0]))
    double(x, SIDE)
    assert SIDE not in x.asked and heard(driver, "launch", "wait") == [("launch", SIDE)]


@pytest.mark.parametrize("stream", [0, SIDE])
def test_a_temporary_lives_until_its_stream_has_used_it(driver, stream):
    x, other = (Foreign(to_device(driver.gpu, X[0])) for _ in range(2))
    alive, other_alive = weakref.ref(x), weakref.ref(other)
    driver.busy.add(stream)
    double(x, stream) if stream else fg.jit(lambda x: x + 1)(x)
    double(other, THEIRS)
    del x, other
    gc.collect()
    if stream:  # a busy stream holds up no other
        eventually(lambda: other_alive() is None)
    assert alive() is not None
    driver.busy.clear()
    eventually(lambda: alive() is None)


@pytest.mark.parametrize("own_stream", [None, THEIRS])
def test_steady_calls_neither_allocate_nor_wait_for_the_gpu(driver, own_stream):
    function, x = two_steps(), Foreign(to_device(driver.gpu, X), own_stream)
    for _ in range(3):
        function(x)
    driver.log.clear()
    for _ in range(20):
        function(x)
    assert {entry[0] for entry in driver.log} <= {"launch", "wait", "cuMemsetD8Async"}  # the last is the sanitizer's
    assert len(heard(driver, "launch")) == 40


def test_a_block_is_used_again_only_after_waiting_for_the_stream_that_read_it(driver):
    new = memory.allocator("dlpack", driver.gpu, dtypes.float32, (100,), (1,))
    first, address = new()
    first.__dlpack__(stream=THEIRS)
    del first
    second, other = new()
    assert other != address and heard(driver, "wait") == [("wait", THEIRS, 0)]
    second.__dlpack__(stream=THEIRS)
    assert ("wait", 0, THEIRS) in driver.log and new()[1] == address


def test_idle_blocks_are_bounded_and_make_way_when_memory_is_full(driver):
    def new(size):
        return memory.allocator("dlpack", driver.gpu, dtypes.uint8, (size,), (1,))()[0]

    arrays = [new(50 << 20) for _ in range(8)]
    del arrays
    assert len(driver.blocks) == 2  # an eighth of 1 GiB
    driver.failing = driver.asked + 1
    kept = new(1000)
    assert driver.blocks == {kept.address}
    driver.failing = driver.asked + 1
    with pytest.raises(DeviceError, match="OUT_OF_MEMORY"):
        new(1000)


def test_a_copy_of_a_host_result_is_a_copy():
    array, _ = memory.allocator("dlpack", None, dtypes.float32, X.shape, (1, 8))()
    np.copyto(array._bits, X.view(np.uint32))
    shared, copied = np.from_dlpack(array), np.from_dlpack(array, copy=True)
    assert shared.ctypes.data == array.address and not np.shares_memory(shared, copied)
    np.testing.assert_array_equal(copied, X)
    with pytest.raises(BufferError):
        array.__dlpack__(dl_device=(2, 0))


@pytest.mark.emulated
def test_copies_of_a_device_result(device):
    array = to_device(device, X[0])
    copy = array._copy(device)
    double(Foreign(array))
    np.testing.assert_array_equal(np.from_dlpack(array, device="cpu"), 2 * X[0])
    np.testing.assert_array_equal(from_device(copy), X[0])
    with pytest.raises(BufferError):
        np.from_dlpack(array, device="cpu", copy=False)


class OnItsOwnStream:
    """A library that does all its work, and orders its allocator, on one non-blocking stream."""

    def __init__(self, tensor, stream):
        self.tensor, self.stream = tensor, stream

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()

    def __dlpack__(self, **options):
        with torch.cuda.stream(self.stream):
            return self.tensor.__dlpack__(**options)

    def __array_namespace__(self):
        return self

    def from_dlpack(self, array):
        with torch.cuda.stream(self.stream):
            return torch.from_dlpack(array)


@pytest.mark.gpu
def test_a_slow_producer_is_waited_for():
    theirs, ours, add = torch.cuda.Stream(), torch.cuda.Stream(), fg.jit(lambda x, y: x + y)
    x, y = torch.zeros(1024, device="cuda"), torch.ones(1024, device="cuda")
    for value in (1.0, 2.0, 3.0):
        torch.cuda.synchronize()
        with torch.cuda.stream(theirs):
            torch.cuda._sleep(SPIN)
            x.fill_(value)
        with torch.cuda.stream(ours):
            assert add(OnItsOwnStream(x, theirs), y).tolist() == [value + 1] * 1024


@pytest.mark.gpu
def test_a_temporary_is_not_overwritten_and_the_host_does_not_wait():
    theirs, function = torch.cuda.Stream(), two_steps()
    for turn in range(4):
        with torch.cuda.stream(theirs):
            x = torch.full((8, 32), float(turn), device="cuda")
        torch.cuda._sleep(SPIN)
        result = function(OnItsOwnStream(x, theirs))
        assert turn < 3 or not torch.cuda.default_stream().query()
        del x
        with torch.cuda.stream(theirs):
            torch.full((8, 32), -1.0, device="cuda")
            assert result.tolist() == [64.0 * turn] * 8


@pytest.mark.gpu
def test_a_producer_sees_an_update():
    theirs, ours, x = torch.cuda.Stream(), torch.cuda.Stream(), torch.ones(32, device="cuda")
    for turn in range(1, 4):
        torch.cuda.synchronize()
        with torch.cuda.stream(ours):
            torch.cuda._sleep(SPIN)
        double(OnItsOwnStream(x, theirs), ours)
        with torch.cuda.stream(theirs):
            assert x.tolist() == [2.0**turn] * 32


@pytest.mark.gpu
def test_a_call_with_both_kinds_is_captured_while_arrays_are_being_let_go():
    add, y = fg.jit(lambda x, y: x + y), torch.ones(8, 32, device="cuda")
    x = to_device(placement.gpus("amd" if torch.version.hip else "nvidia")[0], X)
    graph, stream, x = torch.cuda.CUDAGraph(), torch.cuda.Stream(), Foreign(x)
    add(x, y)
    torch.cuda._sleep(SPIN)
    add(x, y)
    with torch.cuda.stream(stream):
        graph.capture_begin()
        result = add(x, y)
        time.sleep(0.2)
        graph.capture_end()
    graph.replay()
    np.testing.assert_array_equal(result.cpu(), X + 1)
