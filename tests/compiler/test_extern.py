"""Kernels that call LLVM bitcode."""

import numpy as np
import pytest
from llvmlite import binding

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl import ArgumentError, CompileError, TargetError

LIBRARY = """
@gain = addrspace(1) externally_initialized global float 1.0
define float @scaled(float %x, i32 %n) noinline {
    %gain = load float, ptr addrspace(1) @gain
    %wide = sitofp i32 %n to float
    %product = fmul float %x, %gain
    %sum = fadd float %product, %wide
    ret float %sum
}
define void @put(ptr %p, <2 x float> %v) {
    store <2 x float> %v, ptr %p, align 4
    ret void
}
"""


def bitcode(triple=""):
    module = binding.parse_assembly(LIBRARY)
    module.triple = triple
    return module.as_bitcode()


def launcher(scaled):
    put = fx.Extern("put", [fx.Pointer, fx.Float32x2], bitcode=bitcode())

    @flyc.kernel
    def kernel(x, out):
        t = fx.thread_idx.x
        put(fx.get_iter(out) + 2 * t, [scaled(x[t], t), scaled(x[t], 100)])

    return flyc.jit(lambda x, out: kernel(x, out).launch(block=8))


def declare(**options):
    return fx.Extern("scaled", [fx.Float32, fx.Int32], fx.Float32, **{"bitcode": bitcode(), **options})


X, OUT = np.arange(8, dtype=np.float32), np.zeros((8, 2), np.float32)


@pytest.mark.emulated
def test_a_post_load_processor_sets_a_variable_once(device, tmp_path):
    sizes = []

    def set_gain(loaded):
        address, size = loaded.variable("gain")
        value = np.array([4], np.float32)
        loaded.gpu.upload(address, value.ctypes.data, size)
        sizes.append(size)

    (tmp_path / "library.bc").write_bytes(bitcode())
    run = launcher(declare(bitcode={device.target.vendor: tmp_path / "library.bc"}, post_load=set_gain))
    for _ in range(2):
        out = np.full((8, 2), np.nan, np.float32)
        run(X, out)
        np.testing.assert_array_equal(out, np.stack([5 * X, 4 * X + 100], axis=1))
    assert sizes == [4]


def test_the_simulator_says_that_nothing_was_loaded(monkeypatch):
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    with pytest.raises(TargetError, match=r"needs a GPU.*no module is loaded for its post-load processors"):
        launcher(declare(post_load=[print]))(X, OUT)


def test_linking_needs_no_gpu_and_checks_the_library(target, monkeypatch):
    monkeypatch.setenv("COMPILE_ONLY", "1")
    launcher(declare())(X, OUT)
    with pytest.raises(CompileError, match="nothing defines absent"):
        launcher(fx.Extern("absent", [fx.Float32, fx.Int32], fx.Float32, bitcode=bitcode()))(X, OUT)
    with pytest.raises(CompileError, match=r"scaled is float \(float, i32\) in its bitcode, not float \(float, i64\)"):
        launcher(fx.Extern("scaled", [fx.Float32, fx.Int64], fx.Float32, bitcode=bitcode()))(X, OUT)
    with pytest.raises(CompileError, match="the bitcode is for x86_64"):
        launcher(declare(bitcode=bitcode("x86_64-unknown-linux-gnu")))(X, OUT)
    with pytest.raises(CompileError, match="LLVM cannot compile"):
        launcher(declare(bitcode=bitcode()[:40]))(X, OUT)
    with pytest.raises(TargetError, match=f"has bitcode for gfx000, and none for {target}"):
        launcher(declare(bitcode={"gfx000": bitcode()}))(X, OUT)


def test_misuse(tmp_path):
    with pytest.raises(ArgumentError, match="bitcode: the data is not LLVM bitcode"):
        declare(bitcode=LIBRARY.encode())
    with pytest.raises(ArgumentError, match="bitcode: cannot read"):
        declare(bitcode=tmp_path / "absent.bc")
    with pytest.raises(ArgumentError, match="scaled takes 1 arguments, not 2"):
        launcher(fx.Extern("scaled", [fx.Float32], fx.Float32, bitcode=bitcode()))(X, OUT)
