"""For tests of `fx.nvvm`: every kernel that they run must also assemble without complaint."""

import subprocess

import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.backend.nvidia.ptxas import find_ptxas
from flydsl.expr import nvvm
from flydsl.runtime.placement import matching_gpu
from flydsl.targets import TARGETS

hopper = pytest.mark.parametrize("target", ["sm_90"])
both = pytest.mark.parametrize("target", ["sm_80", "sm_90"])


def assemble(kernel):
    """Fails on a spill, on a serialised wgmma and on an ignored setmaxnreg."""
    chip = "sm_90a" if ".target sm_90a" in kernel.assembly else "sm_80"
    command = [find_ptxas(), f"-arch={chip}", "-v", "--input-as-string", kernel.assembly, "-o", "/dev/null"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    report = result.stdout + result.stderr
    assert result.returncode == 0, report
    assert "0 bytes stack frame, 0 bytes spill stores" in report, report
    assert not any(word in report for word in ("warning", "serialized", "ignored", "injected", "(C75")), report


def call(launcher, *arguments):
    compiled = flyc.compile(launcher, *arguments)  # which also runs it
    if find_ptxas():
        for kernel in compiled.kernels:
            assemble(kernel)


def run(body, *arrays, **options):
    """The arrays arrive as tensors with static layouts."""
    kernel = flyc.kernel(body)

    @flyc.jit
    def launcher(*tensors):
        kernel(*tensors).launch(**options)

    call(launcher, *map(static, arrays))


def static(array):
    return flyc.from_dlpack(array)


def needs_simulator(target):
    if matching_gpu(TARGETS[target]):
        pytest.skip("a planted fault is for the simulator")


def small_integers(shape, dtype, seed):
    """Their products and sums are exact in every type, so no tolerance can hide a misplaced element."""
    low = 0 if dtype is fx.Uint8 else -4
    return np.random.default_rng(seed).integers(low, 5, shape).astype(dtype.numpy_dtype)


def wait(mbarrier, parity=0, **options):
    nvvm.mbarrier_wait(mbarrier, parity, timeout_ms=2000, **options)


@flyc.jit
def new_mbarrier(allocator, count=1):
    mbarrier = nvvm.allocate_mbarriers(allocator)
    if fx.thread_idx.x == 0:
        nvvm.mbarrier_init(mbarrier, count)
        nvvm.fence_mbarrier_init()
    fx.barrier()
    return mbarrier


def cluster_barrier():
    fx.cluster_arrive()
    fx.cluster_wait()


@flyc.jit
def copy_elements(source, destination):
    """With ordinary loads and stores, which go by the layouts alone."""
    for index in range(fx.thread_idx.x, source.static_size("a copy"), fx.block_dim.x):
        destination[index] = source[index]
