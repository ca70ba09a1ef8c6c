"""From its second call on, a program launches from native code. It must ask the driver for what Python asked for."""

import numpy as np
import pytest
from cuda.bindings import driver as cuda

import flydsl.compiler as flyc
import flydsl.expr as fx
import flydsl.graph as fg
from flydsl import DeviceError
from flydsl.runtime.launch.launcher import Launcher
from flydsl.runtime.program.execution import Execution
from tests.support.device_arrays import from_device, to_device
from tests.support.fake_cuda import fake_card
from tests.support.graphs import BF16, normal

OFFSETS = np.arange(32, dtype=np.float32)


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setenv("FLYDSL_SANITIZE", "0")  # whose fills come between any two kernels
    with fake_card() as fake:
        yield fake


@pytest.fixture
def python_calls(monkeypatch):
    calls, launch = [], Execution._launch
    monkeypatch.setattr(Execution, "_launch", lambda *arguments: calls.append(launch(*arguments)))
    return calls


def staged():
    """Has a literal, a temporary and two kernels."""
    return fg.jit(lambda x: fg.sum((x * 2 + OFFSETS).named("wide"), 1), schedule=lambda s: s["wide"].compute_root())


def test_the_tape_passes_each_call_its_own_addresses(driver, python_calls):
    function, seen, kept = staged(), [], []
    driver.on_launch = lambda argument: seen.append([argument(k) for k in range(2 if len(seen) % 2 else 3)])
    for _ in range(3):
        driver.log, x = [], to_device(driver.gpu, normal(8, 32))
        kept.append((x, result := function(x), [entry for entry in driver.log if entry[0] == "launch"]))
        (source, literal, written), (read, target) = seen[-2:]
        assert (source, target) == (x.address, result.address) and written == read
        assert literal == seen[0][1] and kept[-1][2] == kept[0][2]
    assert len(python_calls) == 1 and driver.held["contexts"] == 0
    assert driver.dependent_launches == 3  # the first kernel of a call waits for all earlier work


def test_descriptors_move_with_their_tensors(driver, python_calls):
    function, seen = fg.jit(lambda a, b: a @ b.T), []
    pairs = [[to_device(driver.gpu, np.zeros((2048, 2048), BF16)) for _ in "ab"] for _ in range(3)]
    function(*pairs[0])
    (kernel,) = function.compile(*pairs[0]).kernels
    descriptors = [k for k, kind in enumerate(kernel.kernel.ir.parameters) if kind == "bytes128"]
    driver.on_launch = lambda argument: seen.append([argument(k) for k in descriptors])
    for a, b in pairs[1:]:
        function(a, b)
        assert {a.address, b.address} <= set(seen[-1])
    assert len(python_calls) == 1


def test_a_failure_names_its_kernel_and_leaves_no_context(driver):
    function, x = staged(), to_device(driver.gpu, normal(8, 32))
    function(x), function(x)
    driver.launch_status = cuda.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
    with pytest.raises(DeviceError, match=r"launching elementwise\w+ failed with CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
        function(x)
    assert driver.held["contexts"] == 0


@flyc.kernel
def copy_kernel(x: fx.Tensor, out: fx.Tensor):
    out[fx.thread_idx.x] = x[fx.thread_idx.x]


@flyc.jit
def by_address(x: fx.Tensor, out: fx.Tensor, stream: fx.Stream = fx.Stream(None)):
    copy_kernel(x, out).launch(grid=1 + fx.Int32(fx.ptrtoint(fx.get_iter(x)) >> 24 & 1), block=32, stream=stream)


def test_a_launcher_that_computes_with_addresses_stays_in_python(driver, python_calls):
    function = fg.jit(lambda x: fg.kernel_call(by_address, x, out=fg.spec((32,), fg.float32)))
    for x in [to_device(driver.gpu, normal(32)) for _ in range(4)]:
        driver.log = []
        function(x)
        assert [entry[2][0] for entry in driver.log if entry[0] == "launch"] == [1 + (x.address >> 24 & 1)]
    assert len(python_calls) == 4


@pytest.mark.emulated
def test_later_calls_give_the_right_values(device, monkeypatch):
    function = staged()
    for seed in range(3):
        x = np.random.default_rng(seed).integers(-9, 9, (8, 32)).astype(np.float32)
        np.testing.assert_array_equal(from_device(function(to_device(device, x))), (x * 2 + OFFSETS).sum(1))
        if seed:
            monkeypatch.setattr(Launcher, "bound", None)  # nothing is recorded again


@pytest.mark.gpu
def test_a_repeated_call_notices_other_tensors(device):
    import torch

    function = fg.jit(lambda x, y: (x * y + 1, fg.sum(x * y, 0) - fg.max(x)))
    whole = torch.randint(-9, 9, (2, 65, 64), device="cuda").float()
    x, y = whole[0, :64], whole[1, :64]
    others = [(x, y), (x, x), (x.T, y), (whole[0].flatten()[1:4097].view(64, 64), y), (x[:32], y[:32]), (x.int(), y)]
    for a, b in others:
        for first, second in [(x, y)] * 3 + [(a, b)] * 3:
            results = function(first, second)
            torch.testing.assert_close(results, (first * second + 1, (first * second).sum(0) - first.max()))
    assert function(x.clone().requires_grad_(), y)[0].requires_grad
