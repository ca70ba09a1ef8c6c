"""The disk cache, the dumps, and the variables that steer them."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl import ArgumentError, CompileError, TargetError
from flydsl.backend.codegen import llvm
from flydsl.runtime import cache, device
from flydsl.runtime.launch import kernel
from tests.support.launchers import axpy, store

ROOT = Path(__file__).parents[2]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FLYDSL_RUNTIME_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def generated(monkeypatch):
    """Gains an entry whenever LLVM generates code."""
    calls, original = [], llvm.generate
    monkeypatch.setattr(llvm, "generate", lambda *args, **kwargs: calls.append(args[1]) or original(*args, **kwargs))
    return calls


def compile_afresh(value=3):
    """As a new process would: with nothing in memory."""
    kernel._interned.cache_clear()

    @flyc.jit
    def constant(out):
        store(out, fx.Int32(value))

    out = np.zeros(1, np.int32)
    compiled = flyc.compile(constant, out)
    assert out[0] == value
    return compiled.kernels[0]


def test_a_binary_is_generated_once_for_each_kernel_and_target(folder, generated, monkeypatch):
    monkeypatch.setenv("FLYDSL_GPU_ARCH", "gfx942")
    first = compile_afresh()
    assert compile_afresh().binary == first.binary and len(generated) == 1
    assert compile_afresh(4).binary != first.binary
    monkeypatch.setenv("FLYDSL_GPU_ARCH", "gfx950")
    assert b"gfx950" in compile_afresh().binary and len(generated) == 3
    assert "gfx950" in compile_afresh().assembly == compile_afresh().assembly and len(generated) == 4  # its listing
    monkeypatch.setattr(cache, "compiler_fingerprint", lambda: "another version")
    compile_afresh()
    assert len(generated) == 5


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b.replace(b"AAA", b"AAB")])
def test_a_damaged_entry_is_rebuilt(folder, generated, damage, monkeypatch):
    monkeypatch.setenv("FLYDSL_GPU_ARCH", "gfx942")
    good = compile_afresh().binary
    (entry,) = folder.rglob("*.json")
    entry.write_bytes(damage(entry.read_bytes()))
    assert compile_afresh().binary == compile_afresh().binary == good and len(generated) == 2


def test_a_folder_that_cannot_be_written_only_costs_time(folder, generated):
    folder.write_text("a file stands in the way, which stops root too")
    assert compile_afresh().binary == compile_afresh().binary and len(generated) == 2


def test_a_full_cache_loses_what_was_used_longest_ago(folder, monkeypatch):
    monkeypatch.setenv("FLYDSL_RUNTIME_CACHE_MIB", "1")
    cache.store("tuning", "precious", 7)
    (folder / "tuning" / "notes.json").write_text("not the cache's own")
    for key in range(30):
        for path in cache.entries():  # a minute passes
            os.utime(path, (0, path.stat().st_mtime - 60))
        cache.store("binaries", str(key), "x" * 100_000)
        assert cache.load("binaries", "0") and sum(path.stat().st_size for path in cache.entries()) <= 1 << 20
    assert [key for key in range(30) if cache.load("binaries", str(key))][:2] in ([0, 21], [0, 22])
    assert cache.load("tuning", "precious") == 7 and (folder / "tuning" / "notes.json").exists()
    monkeypatch.setenv("FLYDSL_RUNTIME_CACHE_MIB", "1 GB")
    with pytest.raises(ArgumentError, match="FLYDSL_RUNTIME_CACHE_MIB: '1 GB' is not a whole number"):
        cache.store("binaries", "another", "x")


def test_the_cache_can_be_turned_off(folder, generated, monkeypatch):
    monkeypatch.setenv("FLYDSL_RUNTIME_ENABLE_CACHE", "0")
    compile_afresh()
    assert len(generated) == 1 and not folder.exists()


def test_run_only_makes_a_miss_an_error(folder, monkeypatch):
    compile_afresh()
    monkeypatch.setenv("FLYDSL_RUNTIME_RUN_ONLY", "1")
    compile_afresh()
    with pytest.raises(CompileError, match="FLYDSL_RUNTIME_RUN_ONLY is set, and the cache lacks store_kernel"):
        compile_afresh(4)


def test_the_simulator_needs_no_binary(folder, generated, monkeypatch):
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    y = np.ones(3, np.float64)
    axpy(y.copy(), y, 2.0, 3)
    assert y.tolist() == [3] * 3 and not generated


def test_eight_processes_fill_one_cache_at_once(folder, monkeypatch):
    script = """if True:
        import hashlib, flydsl.graph as fg
        program = fg.jit(lambda x: x + 1).compile(fg.spec((100,), fg.float32), target="gfx942")
        print(hashlib.sha256(program.kernels[0].binary).hexdigest())"""
    command = [sys.executable, "-c", script]
    processes = [subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) for _ in range(8)]
    answers = {process.communicate()[0] for process in processes}
    assert [process.returncode for process in processes] == [0] * 8
    assert sorted(path.parent.name for path in folder.glob("*/*")) == ["binaries", "launchers"]
    monkeypatch.setenv("FLYDSL_RUNTIME_RUN_ONLY", "1")
    assert answers == {subprocess.check_output(command, cwd=ROOT)}


def test_processes_that_write_one_entry_never_read_half_of_it(folder):
    script = """if True:
        from flydsl.runtime import cache
        for _ in range(40):
            cache.store("test", "key", ["x" * 100000])
            assert cache.load("test", "key") == ["x" * 100000]"""
    processes = [subprocess.Popen([sys.executable, "-c", script], cwd=ROOT) for _ in range(4)]
    assert [process.wait() for process in processes] == [0] * 4
    assert not [path for path in (folder / "test").iterdir() if path.suffix != ".json"]


@pytest.mark.parametrize(("target", "suffix"), [("gfx942", "s"), ("sm_90", "ptx")])
def test_every_stage_is_dumped(target, suffix, tmp_path, monkeypatch):
    monkeypatch.setenv("FLYDSL_DUMP_DIR", str(tmp_path / "all"))
    monkeypatch.setenv("FLYDSL_DUMP_IR", "1")
    launched = compile_afresh()
    files = sorted(next((tmp_path / "all").iterdir()).iterdir())
    stages = [file.name[3:] for file in files]
    assert stages[:3] == ["host.mlir", "traced.mlir", "convert-vector-to-llvm.mlir"]
    assert stages[-3:] == ["translated.ll", "optimized.ll", f"assembly.{suffix}"]
    assert (files[1].read_text(), files[-1].read_text()) == (launched.ir, launched.assembly)

    monkeypatch.setenv("FLYDSL_DUMP_DIR", str(tmp_path / "assembly"))
    monkeypatch.setenv("FLYDSL_DUMP_IR", "0")
    monkeypatch.setenv("FLYDSL_DEBUG_DUMP_ASM", "1")
    compile_afresh()
    assert [file.read_text() for file in (tmp_path / "assembly").glob("*/*")] == [launched.assembly]


def test_diagnostics(folder, target, monkeypatch, capsys, caplog):
    caplog.set_level(logging.WARNING, "flydsl")  # and so it is put back afterwards
    caplog.handler.setLevel(logging.DEBUG)
    monkeypatch.setenv("FLYDSL_DEBUG_PRINT_AFTER_ALL", "1")
    monkeypatch.setenv("FLYDSL_DEBUG_LOG_LEVEL", "info")
    monkeypatch.setenv("FLYDSL_DEBUG_ENABLE_DEBUG_INFO", "1")
    assembly = compile_afresh().assembly
    assert ".loc" in assembly and "launchers.py" in assembly
    assert "optimized.ll -----" in capsys.readouterr().err and "compiled store_kernel" in caplog.text


def test_the_rewriting_of_control_flow_can_be_shown(monkeypatch, capsys):
    monkeypatch.setenv("FLYDSL_DEBUG_AST_DIFF", "1")

    @flyc.jit
    def branching(out, x):
        if x > 0:
            store(out, x)

    branching(np.zeros(1), 1)
    shown = capsys.readouterr().err
    assert "--- branching" in shown and "-    if x > 0:" in shown


def test_compile_only_launches_nothing(generated, folder, monkeypatch):
    monkeypatch.setenv("COMPILE_ONLY", "1")
    y = np.ones(3, np.float16)
    assert flyc.compile(axpy, y, y, 1.0, 3) is None
    assert y.tolist() == [1] * 3 and len(generated) == 1


@pytest.mark.parametrize(
    ("variable", "error"),
    [("FLYDSL_GPU_ARCH", TargetError), ("FLYDSL_DEVICE", ArgumentError), ("COMPILE_ONLY", ArgumentError)],
)
def test_a_bad_variable_is_named(variable, error, monkeypatch):
    monkeypatch.setenv(variable, "banana")
    with pytest.raises(error, match=f"{variable}: 'banana'"):
        compile_afresh()


def test_facts_about_the_default_target(monkeypatch):
    monkeypatch.setenv("FLYDSL_GPU_ARCH", "GFX1201")
    assert (device.get_rocm_arch(), device.is_rdna_arch(), device.get_warp_size()) == ("gfx1201", True, 32)
    monkeypatch.setenv("ARCH", "gfx950")
    assert (device.get_rocm_arch(), device.is_rdna_arch(), device.get_warp_size()) == ("gfx950", False, 64)
    assert [device.get_warp_size(name) for name in ("gfx90a", "gfx1030", "gfx1250")] == [64, 32, 32]


def test_without_a_gpu_the_default_is_gfx942():
    script = "from flydsl.runtime.device import get_rocm_arch; print(get_rocm_arch())"
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1", "ROCM_PATH": ""}
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=os.environ | hidden) == b"gfx942\n"
