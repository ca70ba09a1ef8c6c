"""`program.save` and `flydsl.load`."""

import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import flydsl
import flydsl.graph as fg
from flydsl import ArgumentError, TargetError
from flydsl.runtime.export import saved
from flydsl.schedule import FlashAttention, MmaTile
from flydsl.schedule.plans.dot import repack
from tests.support.dots import operands
from tests.support.graphs import BF16, normal, plans
from tests.support.sample_programs import SAMPLES, bits, inputs, sample

ROOT = Path(__file__).parents[2]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "program.fly"


@pytest.mark.parametrize("plan", ["AligningCopy", "TransposingCopy", "MaskSurvey"])
def test_kernels_that_prepare_for_another_are_saved_and_ejected(plan, path, monkeypatch):
    monkeypatch.setattr(repack, "MIN_WORK", 0)
    if plan == "MaskSurvey":
        function = fg.jit(lambda q, mask: fg.flash_attention(q, q, q, mask=mask))
        arrays, record = (normal(1, 1, 192, 16, dtype=BF16), normal(192, 192) > 0), FlashAttention(bc=64)
    else:
        function, record = fg.jit(lambda a, b: a @ b), MmaTile(producer_warps=4, splits=1)
        arrays = operands(67, 73, 131, BF16 if plan == "AligningCopy" else np.int8, "tn")
    program = function.compile(*arrays, target="sm_90", schedule=lambda s: s.outputs[0].plan(record))
    assert plan in plans(program)
    program.save(path)
    path.with_suffix(".py").write_text(program.source())
    ejected = runpy.run_path(str(path.with_suffix(".py")))["run"]
    assert bits(flydsl.load(path)(*arrays)) == bits(program(*arrays)) == bits(ejected(*arrays))


@pytest.mark.parametrize("name", SAMPLES)
def test_a_loaded_program_is_the_same_program(name, target, path):
    program = sample(name)
    program.save(path)
    loaded = flydsl.load(path, target=target)
    x, weight = inputs(1)
    assert bits(loaded(x, weight=weight)) == bits(program(*inputs(1)))
    assert (loaded.target, loaded.explain(), loaded.inputs) == (program.target, program.explain(), program.inputs)
    for field in ("name", "plan", "launch", "ir", "assembly", "binary", "resources", "fingerprint", "source"):
        assert [getattr(item, field) for item in loaded.kernels] == [getattr(item, field) for item in program.kernels]
    first = path.read_bytes()
    loaded.save(path)
    assert path.read_bytes() == first and [file.name for file in path.parent.iterdir()] == [path.name]


def in_another_process(path, statements):
    script = f"""if True:
        import sys, numpy as np, flydsl
        program = flydsl.load(sys.argv[1])
        {statements}
        assert not any(name.startswith(("mlir", "llvmlite", "torch", "sympy")) for name in sys.modules)"""
    return subprocess.check_output([sys.executable, "-c", script, path], cwd=ROOT, text=True)


def test_loading_needs_no_compiler(path):
    program = sample("layered")
    program.save(path)
    assert in_another_process(path, "print(program.explain())") == program.explain() + "\n"


@pytest.mark.emulated
def test_running_on_a_gpu_needs_no_compiler_or_cache(device, path, monkeypatch):
    program = sample("layered")
    program.save(path)
    expected = program(np.ones((24, 40), np.float32), np.arange(40, dtype=np.float32))[0]["rows"]
    monkeypatch.setenv("FLYDSL_RUNTIME_ENABLE_CACHE", "0")
    call = 'print(program(np.ones((24, 40), "f4"), np.arange(40, dtype="f4"))[0]["rows"].tobytes().hex())'
    assert in_another_process(path, call).strip() == expected.tobytes().hex()


def test_it_refuses_layouts_that_it_has_no_kernels_for(path):
    sample("generic").save(path)
    x, weight = inputs()
    with pytest.raises(ArgumentError, match=r"x: has the strides \(1, 24\), but the kernels assume \(40, 1\)"):
        flydsl.load(path)(np.asfortranarray(x), weight)


def test_files_that_cannot_be_used_say_why(path):
    sample("generic", target="gfx942").save(path)
    good = path.read_bytes()
    with pytest.raises(TargetError, match="was compiled for gfx942, not for sm_90"):
        flydsl.load(path, target="sm_90")
    for data, message in [
        (good[:-1], "is truncated or altered"),
        (good[:30], "is truncated or altered"),
        (good.replace(b"gfx942", b"gfx950"), "is truncated or altered"),
        (good.replace(b"program 1", b"program 2", 1), "is in format 2, and this flydsl reads 1; upgrade flydsl"),
        (b"", "is not a saved flydsl program"),
        (b"\x80\x04pickle", "is not a saved flydsl program"),
        (saved.seal(b"[]"), "is not a well-formed program"),
    ]:
        path.write_bytes(data)
        with pytest.raises(ArgumentError, match=rf"test_saved.py:\d+: path: .*program.fly {message}"):
            flydsl.load(path)
    with pytest.raises(ArgumentError, match=r"cannot read .*absent: No such file"):
        flydsl.load(path.with_name("absent"))


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    program = sample("generic")
    path.write_text("precious")

    def full_disk(self, data):
        self.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full_disk)
    with pytest.raises(ArgumentError, match="No space left"):
        program.save(path)
    assert path.read_text() == "precious" and len(list(path.parent.iterdir())) == 1


def test_saving_to_a_pipe_does_not_replace_it(path):
    os.mkfifo(path)
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(path.read_bytes)
        sample("generic").save(path)
        assert received.result().startswith(saved.MAGIC) and path.is_fifo()
