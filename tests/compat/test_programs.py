"""Programs written for ROCm/FlyDSL run unchanged. Each compares its result with PyTorch's and prints `ok`."""

import runpy
from pathlib import Path

import pytest

from flydsl.targets import TARGETS

HERE = Path(__file__).parent
WIDE_WAVES = [name for name, target in TARGETS.items() if target.wave == 64]


def run(name, capsys):
    runpy.run_path(str(HERE / name), run_name="__main__")
    return capsys.readouterr().out.strip()


@pytest.mark.emulated
def test_vector_add(target, capsys):
    assert run("01_vector_add.py", capsys) == "ok"


@pytest.mark.emulated
@pytest.mark.parametrize("target", WIDE_WAVES)
def test_row_softmax(target, capsys):
    assert run("02_row_softmax.py", capsys) == "ok"


@pytest.mark.emulated
@pytest.mark.parametrize("target", WIDE_WAVES)
def test_mfma_gemm(target, capsys):
    assert run("03_mfma_gemm.py", capsys) == "ok"


@pytest.mark.parametrize("target", WIDE_WAVES)
@pytest.mark.parametrize("name", ["01_vector_add.py", "02_row_softmax.py", "03_mfma_gemm.py"])
def test_compile_only(name, target, capsys, monkeypatch):
    monkeypatch.setenv("COMPILE_ONLY", "1")
    assert run(name, capsys) == "compiled"


@pytest.mark.gpu
def test_vector_add_on_gpu_tensors(device, capsys, monkeypatch):
    monkeypatch.setenv("FLY_TEST_DEVICE", "cuda")
    assert run("01_vector_add.py", capsys) == "ok"
