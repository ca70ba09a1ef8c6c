"""The `flydsl` command."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import flydsl
from flydsl.cli import main

MODEL = """
import flydsl.graph as fg

@fg.jit
def total(x, scale=1.0):
    return fg.sum((x * scale).named("scaled"), axis=1)

def plain(x):
    return x + 1

def unfused(s):
    s["scaled"].compute_root()

if __name__ == "__main__":
    raise SystemExit("the command must not run this")
"""
X = np.arange(32, dtype=np.float32).reshape(4, 8)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("model.py").write_text(MODEL)

    def command(line, status=0):
        assert main(line.split()) == status
        out, err = capsys.readouterr()
        return err if status else out

    return command


def test_explain(run):
    assert "total on sm_80: 1 kernel" in run("explain model.py:total float32[4,8] scale=2.0 --target sm_80")
    assert "2 kernels" in run("explain model.py:total float32[4,8] 2.0 --schedule unfused")
    assert "plain on" in run("explain model.py:plain int8[]")


def test_a_schedule_goes_out_and_comes_back(run):
    line = "model.py:total float32[4,8] 2.0"
    assert run(f"compile {line} --schedule unfused --emit schedule").count("s.kernel(") == 2
    run(f"compile {line} --schedule unfused --emit schedule -o two.json")
    assert "2 kernels" in run(f"explain {line} --schedule two.json")
    assert "cannot read none.json" in run(f"explain {line} --schedule none.json", status=1)
    assert run(f"compile {line} --emit svg").startswith("<svg")


def test_compile_to_each_form(run):
    line = "compile model.py:total x=float32[4,8] scale=2.0 --target gfx950"
    run(f"{line} -o total.fly")
    program = flydsl.load("total.fly")
    assert program(X).tolist() == (2 * X).sum(1).tolist() and run("explain total.fly") == program.explain() + "\n"
    assert (run(line), run(f"{line} --emit ir")) == (program.kernels[0].assembly, program.kernels[0].ir)
    run(f"{line} --emit binary --kernel 0 -o total.hsaco")
    assert Path("total.hsaco").read_bytes() == program.kernels[0].binary
    run("compile total.fly --emit source -o ejected.py")
    assert runpy.run_path("ejected.py")["run"](X).tolist() == program(X).tolist()


def test_opt(run):
    Path("f.mlir").write_text("func.func @f(%a: i32) -> i32 { %b = arith.subi %a, %a : i32 return %b : i32 }")
    assert "subi" in run("opt f.mlir")
    for passes in ("canonicalize", "cse func.func(canonicalize)", "builtin.module(cse,canonicalize)"):
        assert "arith.constant 0" in run(f"opt f.mlir {passes}")
    assert "the pass nonsense failed" in run("opt f.mlir nonsense", 1)
    assert "not valid MLIR" in run("opt model.py cse", 1)


def test_cache_clears_only_its_own_files(run, monkeypatch):
    monkeypatch.setenv("FLYDSL_RUNTIME_CACHE_DIR", ".")
    assert "0 entries" in run("cache")
    run("compile model.py:plain int16[77]")
    Path("binaries/notes.json").write_text("mine")
    assert ": 2 entries" in run("cache show") and "removed 2 entries" in run("cache clear")
    assert "0 entries" in run("cache") and Path("binaries/notes.json").exists() and Path("model.py").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("explain absent.py:f", "there is no file absent.py"),
        ("explain model.py", "name a function too"),
        ("explain model.py:absent", "defines no function 'absent'"),
        ("explain model.py:total", "missing a required argument: 'x'"),
        ("explain model.py:total float33[4]", "float33 is not a supported dtype"),
        ("explain model.py:total 4x8", "neither an array such as float32[8,64] nor a Python literal"),
        ("explain model.py:total float32[4]", "model.py:6: "),
        ("compile model.py:plain int8[4] --emit binary", "needs -o FILE"),
        ("compile model.py:plain int8[4] --emit source -o model.py", "would overwrite"),
        ("opt absent.mlir", "No such file"),
    ],
)
def test_mistakes_get_one_line(run, line, message):
    error = run(line, 1)
    assert message in error and error.count("\n") == 1 and Path("model.py").read_text() == MODEL


def test_python_dash_m():
    output = subprocess.check_output([sys.executable, "-m", "flydsl", "--version"], cwd=Path(__file__).parents[1])
    assert output.decode().strip() == flydsl.__version__
