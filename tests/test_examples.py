"""Every example runs, and checks its own result."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))
FOR_CDNA = [path for path in EXAMPLES if "mfma" in path.name]


def check(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert "match NumPy" in capsys.readouterr().out


@pytest.mark.emulated
@pytest.mark.parametrize("path", [path for path in EXAMPLES if path not in FOR_CDNA], ids=lambda path: path.stem)
def test_portable_example(target, path, capsys):
    check(path, capsys)


@pytest.mark.emulated
@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
@pytest.mark.parametrize("path", FOR_CDNA, ids=lambda path: path.stem)
def test_cdna_example(target, path, capsys):
    check(path, capsys)
