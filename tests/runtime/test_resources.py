"""Leaks, full memory and threads, against a fake driver. `test_torch_gpu.py` has the same for a real one.

`FLYDSL_TEST_CALLS=100000` makes that many calls.
"""

import gc
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl import DeviceError
from flydsl.backend.devices import device as devices
from flydsl.backend.nvidia import device as nvidia
from flydsl.runtime.arrays.pool import pool_of
from tests.support.device_arrays import to_device
from tests.support.fake_cuda import fake_card
from tests.support.launchers import axpy

CALLS = int(os.environ.get("FLYDSL_TEST_CALLS", "1000"))
OFFSETS = np.arange(32, dtype=np.float32)
X = np.random.default_rng(0).integers(-9, 9, (8, 32)).astype(np.float32)


@pytest.fixture
def driver():
    with fake_card() as fake:
        yield fake


def staged():
    """Has a literal, a temporary and two kernels."""
    return fg.jit(lambda x: fg.sum((x * 2 + OFFSETS).named("wide"), 1), schedule=lambda s: s["wide"].compute_root())


@pytest.mark.parametrize("kind", ["device arrays", "host arrays", "a launcher"])
def test_calls_leak_nothing(driver, kind):
    function, x = staged(), X if kind == "host arrays" else to_device(driver.gpu, X)
    y = to_device(driver.gpu, X.ravel())

    def held_after(count):
        for k in range(count):
            axpy(y, y, float(k), k % 200 + 1) if kind == "a launcher" else function(x)
        gc.collect()
        sys._clear_type_cache()  # which holds up to 4,096 of the names that were looked up
        return driver.held, sys.getallocatedblocks()

    (before, objects), (after, more_objects) = held_after(200), held_after(CALLS)
    assert after == before and more_objects - objects < 200 and driver.launches >= CALLS


def test_results_and_constants_are_freed_with_their_owners(driver):
    function = staged()
    gc.disable()  # the argument must go at once, although its call compiled
    try:
        result = function(to_device(driver.gpu, X))
        pool_of(driver.gpu).release_idle()
        assert driver.held["blocks"] == 2
    finally:
        gc.enable()
    del function, result
    gc.collect()
    pool_of(driver.gpu).release_idle()
    assert driver.held == {"module": 2}


def test_timing_gives_back_its_events_and_graphs_even_when_the_work_fails(driver):
    def failing(*_):
        raise KeyError

    driver.gpu.time(int, 0), driver.gpu.time_replays([int, int], int, 3)
    with pytest.raises(KeyError):
        driver.gpu.time(failing, 0)
    with pytest.raises(KeyError):
        driver.gpu.time_replays([int, failing], int, 3)
    assert not driver.held


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("failing", range(1, 6))
def test_memory_can_run_out_at_each_point_of_a_first_call(driver, on_device, failing):
    """The points are the literal, the two modules, the result (or a host array's copy) and the next block."""
    function, x = staged(), to_device(driver.gpu, X) if on_device else X
    driver.failing = driver.asked + failing
    with pytest.raises(DeviceError, match=r"test_resources.py:\d+: .* CUDA_ERROR_OUT_OF_MEMORY"):
        function(x)
    assert driver.launches == 0
    function(x)
    gc.collect()
    pool_of(driver.gpu).release_idle()
    assert driver.launches == 2 and driver.held == {"module": 2, "blocks": 1 + on_device}


def at_once(work, count=4):
    start = threading.Barrier(count)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda k: (start.wait(), work(k))[1], range(count)))


def test_threads_never_launch_with_each_others_memory(driver):
    function, inputs, mine = staged(), [to_device(driver.gpu, X) for _ in range(4)], threading.local()

    def on_launch(argument):
        time.sleep(0.001)  # the other threads fill in their arguments meanwhile
        mine.seen.append((argument(0), argument(1 if mine.seen else 2)))

    def work(k):
        for _ in range(20):
            mine.seen = []
            result = function(inputs[k])
            (x, written), (read, out) = mine.seen
            assert (x, written, out) == (inputs[k].address, read, result.address)

    driver.on_launch = on_launch
    at_once(work)
    assert driver.held["module"] == 2


def test_threads_that_look_for_gpus_at_once_find_the_same_ones(monkeypatch):
    monkeypatch.setattr(devices, "_found", {})
    monkeypatch.setattr(nvidia, "discover", lambda: time.sleep(0.05) or [object()])
    assert len({*at_once(lambda _: devices.gpus("nvidia")), devices.gpus("nvidia")}) == 1


def first_calls():
    function = staged()
    for k, result in enumerate(at_once(lambda k: function(X + k))):
        np.testing.assert_array_equal(result, ((X + k) * 2 + OFFSETS).sum(1))


def test_threads_can_make_the_first_call_of_a_process_together(tmp_path, monkeypatch):
    monkeypatch.setenv("FLYDSL_RUNTIME_CACHE_DIR", str(tmp_path))
    script = "from tests.runtime.test_resources import first_calls; first_calls()"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)
