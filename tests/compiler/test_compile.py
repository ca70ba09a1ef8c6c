"""`flyc.compile`, the back ends' registry, and the protocol's functions."""

import ctypes
import dataclasses
import shutil
import subprocess

import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl import ArgumentError, CompileError, TargetError
from flydsl.backend.codegen import pipeline, registry
from flydsl.backend.nvidia.ptxas import find_ptxas
from flydsl.compiler import protocol
from flydsl.compiler.kernel_function import CompilationContext
from flydsl.compiler.pipeline import Pipeline
from tests.support.device_arrays import from_device, to_device
from tests.support.launchers import axpy, count_traces, store

needs_cc = pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler")


@pytest.mark.emulated
def test_compile_runs_once_and_returns_a_callable(target, monkeypatch):
    @flyc.jit
    def add(x, y, gain: fx.Constexpr[float], *, n: fx.Int32):
        axpy(x, y, gain, n)

    x, y = np.arange(5, dtype=np.float32), np.zeros(5, np.float32)
    compiled = flyc.compile(add, x, y, 2.0, n=5)
    assert isinstance(compiled, flyc.CompiledFunction) and y.tolist() == [0, 2, 4, 6, 8]
    traced = count_traces(monkeypatch)
    compiled(x, y, 100.0, 3)
    assert y.tolist() == [0, 4, 8, 6, 8] and not traced
    wide = np.zeros(5)
    compiled(x, wide, 100.0, 5)
    assert wide.tolist() == [0, 2, 4, 6, 8]
    (launched,) = compiled.kernels
    assert (launched.launch.grid, launched.launch.block) == ((1, 1, 1), (64, 1, 1)) and target in launched.assembly


@pytest.mark.emulated
def test_max_blocks_per_cu_follows_shared_memory(target):
    if target.startswith("sm_") and find_ptxas() is None:
        pytest.skip("needs ptxas")

    @flyc.kernel
    def mark(out):
        out[0] = 1

    @flyc.jit
    def launch(out, size: fx.Int32):
        mark(out).launch(smem=size)

    expected = {"gfx942": [1], "gfx950": [3], "gfx1100": [1, 2], "gfx1201": [1, 2], "gfx1250": [6]}  # a CU or a WGP
    compiled = flyc.compile(launch, np.zeros(1), 50_000)
    assert compiled.max_blocks_per_cu() in (expected | {"sm_80": [3], "sm_90": [4]})[target]
    assert compiled.kernels[0].resources.limiter in ("LDS", "shared memory")


@pytest.mark.parametrize("target", ["gfx942"])
def test_hints(target):
    def make():
        return flyc.jit(lambda x, y: axpy(x, y, 3.0, 4))

    x, function = np.ones(4, np.float32), make()
    assert "fma" in flyc.compile[{"fast_fp_math": True}](function, x, x.copy()).kernels[0].assembly
    assert "fma" not in flyc.compile(function, x, x.copy()).kernels[0].assembly
    assert flyc.compile[{"waves_per_eu": 2}](function) is function
    assert "rocdl.waves_per_eu = 2" in flyc.compile(function, x, x.copy()).kernels[0].ir
    with pytest.raises(ArgumentError, match="hints: 'faster' is not one of"):
        flyc.compile[{"faster": True}](make())
    with pytest.raises(ArgumentError, match=r"is not a @flyc.jit function"):
        flyc.compile(print, x)


def axpy_code(function):
    return flyc.compile(function, x := np.ones(4, np.float32), x.copy()).kernels[0]


def fresh_axpy():
    return flyc.jit(lambda x, y: axpy(x, y, 3.0, 4))


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_hints_from_a_context_an_attribute_and_an_inlined_function(target):
    function = fresh_axpy()
    with CompilationContext.compile_hints({"fast_fp_math": True}):
        assert "fma" in axpy_code(function).assembly
    assert "fma" not in axpy_code(function).assembly
    function.compile_hints["maxnreg"] = 40
    limit = '"amdgpu-num-vgpr", "40"' if target == "gfx942" else "nvvm.maxnreg = 40"
    assert limit in axpy_code(function).ir
    assert limit in axpy_code(flyc.jit(lambda x, y: function(x, y))).ir
    function.compile_hints["faster"] = True
    with pytest.raises(ArgumentError, match="hints: 'faster' is not one of"):
        axpy_code(function)


@pytest.mark.parametrize("target", ["gfx942"])
def test_llvm_options_reach_one_kernel_or_are_refused(target):
    def code(options):
        return axpy_code(flyc.compile[{"llvm_options": options}](fresh_axpy())).assembly

    eager = code({"amdgpu-waitcnt-forcezero": True})
    assert eager.count("s_waitcnt") > 2 * code({"enable-post-misched": False}).count("s_waitcnt")
    assert eager.count("s_waitcnt") > 2 * axpy_code(flyc.jit(lambda x, y: axpy(x, y, 5.0, 4))).assembly.count(
        "s_waitcnt"
    )
    with pytest.raises(CompileError, match="has no option 'go-faster'"):
        code({"go-faster": True})
    with pytest.raises(CompileError, match="'7' is invalid value"):
        code({"enable-post-misched": 7})
    with pytest.raises(CompileError, match="is refused"):
        code({"info-output-file": "notes"})
    with pytest.raises(ArgumentError, match="llvm_options"):
        code({"enable-post-misched": 0.5})


@pytest.mark.parametrize("target", ["gfx942"])
def test_function_attributes_reach_llvm(target):
    def code(attributes):
        kernel = flyc.kernel(lambda x, y: y.iter.store(x[0] * x[1]))
        return axpy_code(flyc.jit(lambda x, y: kernel(x, y, value_attrs=attributes).launch())).assembly

    flushing = [["denormal-fp-math-f32", "preserve-sign,preserve-sign"], "nounwind"]
    assert "float_denorm_mode_32 0" in code({"passthrough": flushing})
    assert "float_denorm_mode_32 3" in code({})
    for wrong in {"passthrough": [["a", 1]]}, {"other": [[1.5]]}:
        with pytest.raises(ArgumentError, match="value_attrs"):
            code(wrong)


@flyc.jit
def staircase(x: fx.Tensor, y: fx.Tensor, steps: fx.Uint8, negate: fx.Boolean, stream: fx.Stream = None):
    n, gain = x.shape.unpack(), fx.Float32(1)
    for step in range(steps):
        axpy(x, y, -gain if negate else gain, n - 7 * step, stream)
        gain = gain * 2
    while n > 50:
        n = n // 3
        axpy(x, y, 64.0, n, stream)


@needs_cc
def test_exported_c_compiles_without_warnings(target, tmp_path):
    x = np.ones(100, np.float32)
    compiled = flyc.compile(staircase, x, x.copy(), 1, False)
    compiled.export_to_c(tmp_path, "stairs", function_prefix="climb")
    header = (tmp_path / "stairs.h").read_text()
    assert "int climb(void * /* x */, int32_t /* x.shape[0] */, void * /* y */" in header
    subprocess.run(["cc", "-std=c11", "-Wall", "-Wno-unused", "-Werror", "-c", "stairs.c"], cwd=tmp_path, check=True)
    with pytest.raises(ArgumentError, match=r"file_name: '../up' is not a plain file name"):
        compiled.export_to_c(tmp_path, "../up")


@pytest.mark.emulated
@needs_cc
def test_exported_c_runs(device, tmp_path):
    x = np.arange(100, dtype=np.float32)
    expected = np.zeros_like(x)
    flyc.compile(staircase, x, expected, 3, True).export_to_c(tmp_path, "stairs")
    assert expected[[10, 40, 90, 99]].tolist() == [10 * 57, 40 * -7, 90 * -3, -99]
    with open("/proc/self/maps") as maps:
        name = "libamdhip64.so" if device.target.vendor == "amd" else "libcuda.so"
        driver = next(line.split()[-1] for line in maps if name in line)
    subprocess.run(["cc", "-shared", "-fPIC", "stairs.c", driver, "-o", "stairs.so"], cwd=tmp_path, check=True)
    library = ctypes.CDLL(str(tmp_path / "stairs.so"))
    there = [to_device(device, array) for array in (x, np.zeros_like(x))]
    arguments = [*there, np.uint8(3), True, fx.Stream(None)]
    with device.current():
        assert library.stairs_load() == 0
        assert library.stairs(*(value for argument in arguments for value in protocol.c_abi_spec(argument))) == 0
        np.testing.assert_array_equal(from_device(there[1]), expected)
        assert library.stairs_unload() == 0


def test_built_in_back_ends(monkeypatch):
    monkeypatch.setenv("FLYDSL_GPU_ARCH", "gfx1100")
    assert flyc.compile_backend_name() == "rocm" and flyc.get_backend().target == flyc.GPUTarget("rocm", "gfx1100", 32)
    assert flyc.get_backend(arch="sm_90").target == flyc.GPUTarget("cuda", "sm_90", 32)
    assert flyc.get_backend("cuda").target.arch == "sm_80" and Pipeline is pipeline.Pipeline
    with pytest.raises(TargetError, match="'rocm' cannot compile for sm_90"):
        flyc.get_backend("rocm", arch="sm_90")
    with pytest.raises(TargetError, match="'metal' is not a back end"):
        flyc.get_backend("metal")


@pytest.mark.parametrize("target", ["gfx942"])
def test_a_registered_back_end_compiles_the_kernels(target, monkeypatch):
    class Signed(type(flyc.get_backend())):
        def finish(self, kernel, generated):
            binary = super().finish(kernel, generated)
            return dataclasses.replace(binary, assembly=binary.assembly + "; signed")

    def assembly():
        return flyc.compile(flyc.jit(lambda out: store(out, 1)), np.zeros(1)).kernels[0].assembly

    monkeypatch.setattr(registry, "_backends", dict(registry.BUILT_IN))
    assert issubclass(Signed, flyc.BaseBackend)
    flyc.register_backend("signed", Signed)
    with pytest.raises(ArgumentError, match="already a back end called 'signed'"):
        flyc.register_backend("signed", Signed)
    flyc.register_backend("signed", Signed, force=True)
    assert not assembly().endswith("; signed")
    monkeypatch.setenv("FLYDSL_COMPILE_BACKEND", "signed")
    assert flyc.compile_backend_name() == "signed" and assembly().endswith("; signed")
    monkeypatch.delenv("FLYDSL_COMPILE_BACKEND")
    assert not assembly().endswith("; signed")


class Interval:
    """A value type that takes part in every protocol."""

    def __init__(self, low, high):
        self.low, self.high = low, high

    def __extract_to_ir_values__(self):
        return protocol.extract_to_ir_values([self.low, self.high])

    @classmethod
    def __construct_from_ir_values__(cls, values):
        return cls(*protocol.construct_from_ir_values([fx.Int32(0)] * 2, values))

    @classmethod
    def __dsl_size_of__(cls):
        return 8

    @classmethod
    def __dsl_align_of__(cls):
        return 4

    @classmethod
    def __peek_from_ptr__(cls, ptr):
        return cls(protocol.peek_from_ptr(fx.Int32, ptr), protocol.peek_from_ptr(fx.Int32, ptr + 4))

    @classmethod
    def __poke_into_ptr__(cls, ptr, value):
        protocol.poke_into_ptr(fx.Int32, ptr, value.low)
        protocol.poke_into_ptr(fx.Int32, ptr + 4, value.high)


class Window:
    def __init__(self, start, width):
        self.start, self.width = start, width

    def __fly_flatten__(self):
        return [self.start], self.width

    @classmethod
    def __fly_unflatten__(cls, static, children):
        return cls(children[0], static)


def test_a_users_types_pass_from_the_host_to_shared_memory(target):
    seen = []

    @flyc.kernel
    def kernel(out, interval):
        slot = fx.SharedAllocator().allocate(Interval)
        slot.poke(interval)
        out[0], out[1] = slot.peek().low, slot.peek().high
        seen.append((CompilationContext.get_current(), list(map(str, protocol.get_ir_types(interval)))))

    @flyc.jit
    def launch(out, window):
        kernel(out, Interval(window.start, window.start + window.width)).launch()

    out = np.zeros(2, np.int32)
    launch(out, Window(5, 3))
    launch(out, Window(6, 3))
    ((context, types),) = seen
    assert out.tolist() == [6, 9] and types == ["i32", "i32"]
    assert (context.target.name, context.in_kernel, CompilationContext.get_current()) == (target, True, None)
    assert isinstance(Interval(0, 0), protocol.DslType) and issubclass(Interval, protocol.Storable)
    assert isinstance(Window(0, 0), protocol.JitArgument) and not isinstance(Window(0, 0), protocol.DslType)
    assert (protocol.dsl_size_of(Interval), protocol.dsl_align_of(Interval)) == (8, 4)


def test_how_an_argument_is_passed():
    x = np.zeros((3, 4), np.float32)
    assert list(map(str, protocol.get_ir_types((x, 1.5)))) == ["i64", "i32", "i32", "i64", "f32"]
    assert [item.value for item in protocol.c_abi_spec((x, 1.5))] == [x.ctypes.data, 3, 4, 4, 1.5]
    assert protocol.cache_signature(x) == protocol.cache_signature(x[:2]) != protocol.cache_signature(x.T)
    assert protocol.cache_signature(Window(1, 2)) != protocol.cache_signature(Window(1, 3))
