"""Every example runs, and checks its own result."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))
ONLY_FOR = {"04_mfma_gemm": ["gfx942", "gfx950"], "hopper_gemm": ["sm_90"]}


def check(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out.strip()  # it prints only once its own comparison has passed


@pytest.mark.emulated
@pytest.mark.parametrize("path", [path for path in EXAMPLES if path.stem not in ONLY_FOR], ids=lambda path: path.stem)
def test_portable_example(target, path, capsys):
    check(path, capsys)


@pytest.mark.emulated
@pytest.mark.parametrize(
    "target, path",
    [
        pytest.param(target, path, id=f"{target}-{path.stem}")
        for path in EXAMPLES
        for target in ONLY_FOR.get(path.stem, ())
    ],
)
def test_example_for_one_kind_of_gpu(target, path, capsys):
    check(path, capsys)
