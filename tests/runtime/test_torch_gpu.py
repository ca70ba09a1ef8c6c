"""PyTorch's GPU tensors: streams, graph capture and threads."""

import gc
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
import flydsl.graph as fg
from flydsl import ArgumentError, DeviceError
from tests.support.device_arrays import to_device
from tests.support.launchers import axpy

pytestmark = pytest.mark.gpu
OFFSETS = np.arange(512, dtype=np.float32)


@pytest.fixture
def torch(device):
    import torch

    return torch


def staged(x):
    """Has a literal, a temporary and two kernels."""
    return fg.sum((x * 2 + OFFSETS).named("wide"), axis=1)


def reference(torch, x):
    return (x * 2 + torch.from_numpy(OFFSETS).to(x.device)).sum(1)


def compiled(x):
    return fg.jit(staged).compile(x, schedule=lambda s: s["wide"].compute_root())


def whole_numbers(torch):
    return torch.randint(-9, 9, (64, 512), device="cuda").float()


def test_launches_wait_their_turn_on_the_current_stream_and_the_host_does_not(torch):
    x, y, side = whole_numbers(torch), torch.zeros(100, device="cuda"), torch.cuda.Stream()
    program, ones, fresh = compiled(x), torch.ones_like(y), whole_numbers(torch)
    with torch.cuda.stream(side):
        program(x), axpy(ones, y, 1.0, 100), x.copy_(x + 0), y.fill_(0)  # loading a module may wait for the GPU
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(1_000_000_000)
        x.copy_(fresh)
        y.fill_(5)
        result = program(x)
        axpy(ones, y, 2.0, 100)
    assert not side.query()
    side.synchronize()
    assert torch.equal(result, reference(torch, fresh)) and torch.equal(y, ones * 7)


def test_a_stream_argument_overrides_the_current_one(torch):
    x, y, side = torch.ones(100, device="cuda"), torch.zeros(100, device="cuda"), torch.cuda.Stream()
    for given in (side, fx.Stream(side), side.cuda_stream):
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(50_000_000)
            y.fill_(5)
        axpy(x, y, 2.0, 100, given)
        side.synchronize()
        assert torch.equal(y, x * 7)


@pytest.mark.parametrize("warm", [True, False], ids=["warm", "first call"])
def test_capture_and_replay(torch, warm):
    if not warm and torch.version.hip:
        pytest.skip("HIP cannot upload a literal during a capture")
    x, total = whole_numbers(torch), torch.zeros(64, device="cuda")
    program, graph = compiled(x), torch.cuda.CUDAGraph()
    add = flyc.jit(lambda source, dest: axpy(source, dest, 4.0 if warm else 8.0, 64))
    if warm:
        add(program(x), total.clone())
    with torch.cuda.graph(graph):
        result = program(x)
        add(result, total)
    expected = torch.zeros_like(total)
    for _ in range(3):
        x.copy_(whole_numbers(torch))
        graph.replay()
        expected += reference(torch, x) * (4 if warm else 8)
        assert torch.equal(result, reference(torch, x)) and torch.equal(total, expected)


def test_threads_on_their_own_streams_share_a_program(torch):
    inputs = [whole_numbers(torch) for _ in range(4)]
    program, results = compiled(inputs[0]), {}
    torch.cuda.synchronize()

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            results[index] = [program(inputs[index]) for _ in range(50)]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.synchronize()
    assert all(torch.equal(result, reference(torch, inputs[at])) for at in range(4) for result in results[at])


def test_a_hundred_thousand_calls_leak_nothing(torch):
    x, function = whole_numbers(torch), fg.jit(staged, schedule=lambda s: s["wide"].compute_root())

    def use_after(calls):
        for _ in range(calls):
            function(x)
        torch.cuda.synchronize()
        gc.collect()
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        return torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[0], sys.getallocatedblocks(), resident_pages

    before = use_after(5000)
    tensors, free, objects, pages = np.subtract(use_after(100_000), before)
    assert tensors == 0 and free > -(4 << 20) and objects < 1000 and pages < 2000
    assert torch.equal(function(x), reference(torch, x))


@pytest.mark.parametrize("stored", [False, True], ids=["a result", "a temporary"])
@pytest.mark.parametrize("kind", ["torch", "dlpack"])
def test_the_next_call_works_after_memory_ran_out(torch, device, kind, stored):
    """A terabyte is asked for, so nothing has to fill the GPU first."""

    def outer(x):
        wide = (x[:, None] * x).named("wide")
        return fg.sum(wide, axis=1) if stored else wide

    long = torch.ones(1 << 19, device="cuda") if kind == "torch" else to_device(device, np.ones(1 << 19, np.float32))
    with pytest.raises(torch.OutOfMemoryError if kind == "torch" else DeviceError, match=r"(?i)out.?of.?memory"):
        fg.jit(outer, schedule=lambda s: s["wide"].compute_root())(long)
    x = whole_numbers(torch)
    assert torch.equal(compiled(x)(x), reference(torch, x))


def test_the_short_call_path_notices_every_difference(torch):
    gain = 2

    @fg.jit
    def scaled(x, shift=0.0):
        return x * gain + shift

    x = torch.randint(-9, 9, (33, 32), device="cuda").float()
    square = x[:32]
    for _ in range(3):
        for given in (square, x[1:], square.T, x.flatten()[1:1025].view(32, 32), square.half(), square.cpu()):
            for shift in (1, 3.0):
                assert torch.equal(scaled(given, shift), given * gain + shift)
            assert torch.equal(scaled(given), given * gain) and torch.equal(scaled(given), given * gain)
        gain += 1


def test_host_and_gpu_tensors_do_not_mix(torch):
    x = torch.ones(4, device="cuda")
    with pytest.raises(ArgumentError, match="y: is on the host, but x is on GPU"):
        axpy(x, x.cpu(), 1.0, 4)


def test_dlpack_both_ways(torch):
    class Foreign:
        def __dlpack__(self, **options):
            return x.__dlpack__(**options)

        def __dlpack_device__(self):
            return x.__dlpack_device__()

    x = whole_numbers(torch)
    assert torch.equal(torch.from_dlpack(compiled(x)(Foreign())), reference(torch, x))


def test_the_driver_reports_resources(torch):
    used = compiled(whole_numbers(torch)).kernels[0].resources
    assert 0 < used.registers <= 128 and used.spills == 0 and used.occupancy > 0
